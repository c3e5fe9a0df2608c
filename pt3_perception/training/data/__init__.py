"""Training scans: validation, leveling, pseudo-labels, caching and sampling."""
