"""Registering a scan to a scan or a map, and verifying the result."""
