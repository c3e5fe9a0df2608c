"""The detectors' datasets and losses."""
