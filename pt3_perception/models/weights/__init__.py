"""Weights files, their metadata, and published checkpoints."""
