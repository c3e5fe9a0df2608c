"""RangeViT."""
