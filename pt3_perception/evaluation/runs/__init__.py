"""Summaries, scores and comparisons of runs and of recorded topics."""
