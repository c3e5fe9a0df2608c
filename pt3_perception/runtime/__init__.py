"""The pipeline, its scheduler and its output messages."""
