"""Finding the pose in a map with no prior, or a rough one."""
