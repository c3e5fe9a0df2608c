"""Training FLAT, on pairs of submaps and on submaps against maps."""
