"""The segmenter, the detector and the localizer on one LiDAR or several."""

import json
import math
import os
from functools import partial
from pathlib import Path
from tempfile import NamedTemporaryFile

import yaml
from ament_index_python.packages import get_package_share_path
from launch import LaunchContext, LaunchDescription
from launch.actions import DeclareLaunchArgument, OpaqueFunction
from launch.events.process import ProcessExited
from launch_ros.actions import Node

PACKAGE = "pt3_perception"
SHARE = get_package_share_path(PACKAGE)
STAGES = ("segmenter", "detector", "localizer")
ARGUMENTS = (
    ("points", "", "The LiDAR's cloud topic. By default, the only published one."),
    ("extra_points", "", "Additional LiDARs' topics, separated by commas."),
    ("odom", "odom", "The wheel odometry topic, if there is one."),
    ("imu", "imu", "The IMU topic, if there is one."),
    ("gps", "gps/fix", "The NavSatFix topic, if there is one."),
    ("map", "", "A PCD, PLY or LAS map. With none, the localizer builds one."),
    ("config", str(SHARE / "config/default.yaml"), "A parameter file for the three nodes."),
    ("namespace", "", "The namespace of the nodes and their topics."),
    ("frame_prefix", "", "Prepended to the odom and base frames, for robots that share /tf."),
)
FLAGS = (
    ("rviz", "Start RViz."),
    ("use_sim_time", "Use the time from /clock."),
    ("separate", "Run each node in a process of its own."),
    ("namespaced_tf", "Use tf and tf_static in the namespace, as Nav2 does for several robots."),
    ("respawn", "Restart a node that dies. If false, its death ends the launch with a failure."),
)
RESPAWN_DELAY = 1.0  # seconds
INPUT_ERROR_STATUS = 2


def is_enabled(arguments: dict[str, str], flag: str) -> bool:
    return arguments[flag].lower() == "true"


def get_remappings(arguments: dict[str, str]) -> list[tuple[str, str]]:
    topics = {"points": "points", "odom": "odom", "imu": "imu", "gps/fix": "gps"}
    remappings = [(topic, arguments[name]) for topic, name in topics.items() if arguments[name]]
    if is_enabled(arguments, "namespaced_tf"):
        remappings += [("/tf", "tf"), ("/tf_static", "tf_static")]
    return remappings


def write_overrides_file(arguments: dict[str, str]) -> str:
    """Write the launch arguments as a parameter file that overrides `config`; return its path."""
    common_values: dict[str, object] = {"use_sim_time": is_enabled(arguments, "use_sim_time")}
    if arguments["frame_prefix"]:
        common_values["frame_prefix"] = arguments["frame_prefix"]
    if arguments["points"]:
        common_values["find_points"] = False
    if arguments["extra_points"]:
        common_values["extra_points"] = [
            name.strip() for name in arguments["extra_points"].split(",")
        ]
    node_values = {"localizer": {"map": arguments["map"]}} if arguments["map"] else {}
    node_values["player"] = json.loads(arguments.get("player_parameters", "{}"))
    sections = {
        f"/**/{name}": {"ros__parameters": common_values | node_values.get(name, {})}
        for name in (*STAGES, "player")
    }
    return write_temporary_file(json.dumps(sections, ensure_ascii=False))


def write_temporary_file(text: str) -> str:
    with NamedTemporaryFile("w", prefix="launch_params_", delete=False, encoding="utf-8") as file:
        file.write(text)
    return file.name


def quote_body_boxes(config_path: str) -> str:
    """The path of the config with each list of `body` boxes quoted: ROS reads only flat lists."""

    def quote_boxes(section: object) -> object:
        if not isinstance(section, dict):
            return section
        body = section.get("body")
        is_nested = isinstance(body, list) and any(isinstance(box, dict | list) for box in body)
        values = {name: quote_boxes(value) for name, value in section.items()}
        return values | {"body": json.dumps(body)} if is_nested else values

    config = yaml.safe_load(Path(config_path).read_bytes())
    if (quoted := quote_boxes(config)) == config:
        return config_path
    return write_temporary_file(yaml.safe_dump(quoted, sort_keys=False, width=math.inf))


def get_transport_environment() -> dict[str, str]:
    """Select our Fast DDS profile: large clouds overflow the default segment and delay TF.

    A profile set by the user is kept, and so is a localhost limit, which this profile could lift.
    """
    variable_names = (
        "FASTRTPS_DEFAULT_PROFILES_FILE",
        "FASTDDS_DEFAULT_PROFILES_FILE",
        "FASTDDS_BUILTIN_TRANSPORTS",
    )
    is_local = os.environ.get("ROS_LOCALHOST_ONLY") == "1"
    is_local |= os.environ.get("ROS_AUTOMATIC_DISCOVERY_RANGE", "SUBNET") != "SUBNET"
    if (
        is_local
        or any(map(os.environ.get, variable_names))
        or Path("DEFAULT_FASTRTPS_PROFILES.xml").exists()
    ):
        return {}
    return {variable_names[0]: str(SHARE / "config/fastdds.xml")}


def create_nodes(context: LaunchContext) -> list[Node]:
    arguments = context.launch_configurations
    if not Path(arguments["config"]).is_file():  # launch_ros would only warn
        raise FileNotFoundError(f"no config file at {arguments['config']}")
    if is_enabled(arguments, "namespaced_tf") and not (
        arguments["namespace"] or arguments.get("ros_namespace")
    ):
        raise ValueError("namespaced_tf:=true requires a namespace")
    common = {
        "namespace": arguments["namespace"] or None,
        "remappings": get_remappings(arguments),
        "output": "screen",
    }
    parameter_paths = [quote_body_boxes(arguments["config"]), write_overrides_file(arguments)]
    nodes = [
        Node(
            package=PACKAGE,
            executable=executable,
            parameters=parameter_paths,
            additional_env=get_transport_environment(),
            respawn=is_enabled(arguments, "respawn"),
            respawn_delay=RESPAWN_DELAY,
            on_exit=partial(fail_on_exit, respawns=is_enabled(arguments, "respawn")),
            **common,
        )
        for executable in (STAGES if is_enabled(arguments, "separate") else ["perception"])
    ]
    if "player_parameters" in arguments:  # from replay.launch.py
        on_exit = partial(fail_on_exit, respawns=False, may_finish=True)
        nodes.append(
            Node(
                package=PACKAGE,
                executable="player",
                name="player",
                parameters=parameter_paths,
                on_exit=on_exit,
                **common,
            )
        )
    if is_enabled(arguments, "rviz"):
        rviz_arguments = ["-d", str(SHARE / "rviz/perception.rviz")]
        if prefix := arguments["frame_prefix"]:
            rviz_arguments += ["-f", prefix.lstrip("/") + "/" * prefix[-1].isalnum() + "odom"]
        rviz_parameters = [{"use_sim_time": is_enabled(arguments, "use_sim_time")}]
        nodes.append(
            Node(
                package="rviz2",
                executable="rviz2",
                arguments=rviz_arguments,
                parameters=rviz_parameters,
                **common | {"output": "log"},
            )
        )
    return nodes


def fail_on_exit(
    event: ProcessExited, context: LaunchContext, *, respawns: bool, may_finish: bool = False
) -> None:
    """End the launch unless the node restarts. Only an exception gives it a nonzero exit status.

    A wrong path or setting always ends it, since a restart would fail again.
    """
    is_expected = context.is_shutdown or (may_finish and event.returncode == 0)
    if not is_expected and (not respawns or event.returncode == INPUT_ERROR_STATUS):
        raise RuntimeError(f"{event.process_name} exited with returncode={event.returncode}")


def generate_launch_description() -> LaunchDescription:
    flag_options = {"default_value": "false", "choices": ["true", "false", "True", "False"]}
    return LaunchDescription(
        [
            *(
                DeclareLaunchArgument(name, default_value=value, description=description)
                for name, value, description in ARGUMENTS
            ),
            *(
                DeclareLaunchArgument(name, description=description, **flag_options)
                for name, description in FLAGS
            ),
            OpaqueFunction(function=create_nodes),
        ]
    )
