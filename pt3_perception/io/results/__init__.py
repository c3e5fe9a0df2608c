"""Predictions and ground truth for each scan, from a run or from recorded topics."""
