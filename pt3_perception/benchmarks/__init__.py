"""`pt3 bench`: speed and memory, compared with other libraries (the peers)."""
