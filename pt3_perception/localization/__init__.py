"""Odometry, maps, relocalization and mapping."""
