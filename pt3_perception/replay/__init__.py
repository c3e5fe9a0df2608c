"""Runs of recordings: one at a time, resumed, or in batches."""
