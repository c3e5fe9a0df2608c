"""Labeled datasets: their index, layouts and label sets."""
