"""The segmenters' datasets and losses."""
