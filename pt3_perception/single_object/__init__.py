"""PCT and the Octree Transformer in use, on one object at a time."""
