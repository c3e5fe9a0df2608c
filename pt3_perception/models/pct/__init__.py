"""The Point Cloud Transformer."""
