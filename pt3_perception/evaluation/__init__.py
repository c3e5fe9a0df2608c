"""Scoring of runs, recorded topics and networks against ground truth, and sensor inspection."""
