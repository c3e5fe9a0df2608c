"""Augmentations of leveled scans: sensor simulation, lawns and pasted objects."""
