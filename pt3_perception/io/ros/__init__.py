"""ROS messages as dictionaries, topics and TF. Nothing here needs a ROS installation."""
