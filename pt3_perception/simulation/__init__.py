"""Procedural scenes and ray-cast LiDARs, with ground-truth labels, boxes and poses."""
