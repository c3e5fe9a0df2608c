"""Voxelizers: from leveled points to a sparse network's input."""
