"""`pt3 compare`: the differences between two runs of one input, checked against limits."""
