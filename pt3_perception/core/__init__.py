"""Scans, results, poses and settings. NumPy only."""
