"""Plays a bag to the three nodes, in simulated time. Takes perception.launch.py's arguments too."""

import json

from ament_index_python.packages import get_package_share_path
from launch import LaunchContext, LaunchDescription
from launch.actions import DeclareLaunchArgument, IncludeLaunchDescription, OpaqueFunction
from launch.launch_description_sources import PythonLaunchDescriptionSource

PLAYER_ARGUMENTS = (
    ("bag", None, "A ROS 1 or ROS 2 bag, or a directory of cloud files."),
    ("topic", "", "The bag's cloud topic, if it has several."),
    ("rate", "1.0", "Playback speed, as a factor of real time."),
    ("loop", "false", "Restart at the end."),
)


def set_player_parameters(context: LaunchContext) -> None:
    """perception.launch.py starts the player, so that it has the nodes' settings and remappings."""
    arguments = context.launch_configurations
    values = {name: arguments[name] for name, *_ in PLAYER_ARGUMENTS}
    typed_values = {"rate": float(values["rate"]), "loop": values["loop"].lower() == "true"}
    arguments["player_parameters"] = json.dumps(values | typed_values, ensure_ascii=False)


def generate_launch_description() -> LaunchDescription:
    perception_path = get_package_share_path("pt3_perception") / "launch/perception.launch.py"
    return LaunchDescription(
        [
            *(
                DeclareLaunchArgument(name, default_value=value, description=description)
                for name, value, description in PLAYER_ARGUMENTS
            ),
            OpaqueFunction(function=set_player_parameters),
            IncludeLaunchDescription(
                PythonLaunchDescriptionSource(str(perception_path)),
                launch_arguments=[("use_sim_time", "true"), ("points", "points")],
            ),
        ]
    )
