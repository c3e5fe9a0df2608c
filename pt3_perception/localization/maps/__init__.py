"""The maps that a scan is registered to."""
