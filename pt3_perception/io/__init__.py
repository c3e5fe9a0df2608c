"""Input and output: ROS messages, bags, cloud files, datasets and run results."""
