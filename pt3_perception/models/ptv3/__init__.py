"""Point Transformer V3."""
