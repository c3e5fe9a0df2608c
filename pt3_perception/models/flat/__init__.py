"""FLAT, which matches the points of two clouds."""
