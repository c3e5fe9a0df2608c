"""The input layer of the nodes, the commands and Python: time, TF and synchronization."""
