"""LargeKernel3D, as a detector and as a segmenter."""
