"""Training on single objects: PCT and the Octree Transformer."""
