"""Point clouds: `PointCloud2` messages and cloud files."""
