"""Gravity, the ground surface and obstacles, from geometry."""
