"""Building a loop-closed map of a recording."""
