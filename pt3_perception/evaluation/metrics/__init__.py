"""One module per family of metrics. docs/evaluation.md gives their definitions."""
