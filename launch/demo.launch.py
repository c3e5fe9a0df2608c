"""The three nodes on a simulated drive. Takes perception.launch.py's arguments, and `rate`."""

from ament_index_python.packages import get_package_share_path
from launch import LaunchDescription
from launch.actions import IncludeLaunchDescription
from launch.launch_description_sources import PythonLaunchDescriptionSource


def generate_launch_description() -> LaunchDescription:
    replay_path = get_package_share_path("pt3_perception") / "launch/replay.launch.py"
    source = PythonLaunchDescriptionSource(str(replay_path))
    return LaunchDescription(
        [IncludeLaunchDescription(source, launch_arguments=[("bag", ""), ("loop", "true")])]
    )
