"""Motion from one scan to the next."""
