"""The Octree Transformer."""
