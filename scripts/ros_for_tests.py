"""Install real rclpy and Fast DDS into this virtual environment, for the tests.

The community's wheels lack the messages in `PACKAGES`, so those are generated, which needs g++.
"""

import os
import re
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from pt3_perception.io.ros.message_types import VISION_MSGS

WHEELS = (
    "rclpy[fastrtps]",
    "common-interfaces",
    "rosidl-default-generators",
    "rosidl-core-generators",
    "python-cmake-module",
    "ament-package",
    "ament-cmake",
    *(f"ament-cmake-{name}" for name in ("ros", "include-directories", "gmock", "gtest", "pytest")),
)
_OBJECT = (
    "unique_identifier_msgs/UUID object_id\nfloat32 existence_probability\n"
    "ObjectClassification[] classification\n{kind}ObjectKinematics kinematics\nShape shape"
)
_KINEMATICS = "".join(
    f"geometry_msgs/{message}WithCovariance {{prefix}}{name}_with_covariance\n"
    for message, name in (("Pose", "pose"), ("Twist", "twist"), ("Accel", "acceleration"))
)
AUTOWARE_MSGS = {
    "ObjectClassification": "uint8 label\nfloat32 probability",
    "Shape": "uint8 type\ngeometry_msgs/Polygon footprint\ngeometry_msgs/Vector3 dimensions",
    "TrackedObjectKinematics": _KINEMATICS.format(prefix="")
    + "uint8 orientation_availability\nbool is_stationary",
    "TrackedObject": _OBJECT.format(kind="Tracked"),
    "TrackedObjects": "std_msgs/Header header\nTrackedObject[] objects",
    "PredictedPath": "geometry_msgs/Pose[] path\nbuiltin_interfaces/Duration time_step\n"
    "float32 confidence",
    "PredictedObjectKinematics": _KINEMATICS.format(prefix="initial_")
    + "PredictedPath[] predicted_paths",
    "PredictedObject": _OBJECT.format(kind="Predicted"),
    "PredictedObjects": "std_msgs/Header header\nPredictedObject[] objects",
}
PACKAGES = {
    "autoware_perception_msgs": AUTOWARE_MSGS,
    "livox_ros_driver2": {
        "CustomPoint": "uint32 offset_time\nfloat32 x\nfloat32 y\nfloat32 z\n"
        "uint8 reflectivity\nuint8 tag\nuint8 line",
        "CustomMsg": "std_msgs/Header header\nuint64 timebase\nuint32 point_num\n"
        "uint8 lidar_id\nuint8[3] rsvd\nCustomPoint[] points",
    },
    "tf2_msgs": {"TFMessage": "geometry_msgs/TransformStamped[] transforms"},
    "vision_msgs": VISION_MSGS,
}
MANIFEST = """<package format="3">
<name>{name}</name><version>0.0.0</version><description>For tests</description>
<maintainer email="tests@pt3-perception.invalid">tests</maintainer><license>Apache-2.0</license>
<member_of_group>rosidl_interface_packages</member_of_group>
</package>
"""
CMAKE = """cmake_minimum_required(VERSION 3.20)
project({name})
find_package(ament_cmake REQUIRED)
find_package(rosidl_default_generators REQUIRED)
find_package(geometry_msgs REQUIRED)
find_package(unique_identifier_msgs REQUIRED)
rosidl_generate_interfaces({name} {files}
  DEPENDENCIES geometry_msgs std_msgs unique_identifier_msgs)
ament_package()
"""
PREFIX = Path(sys.prefix)


def run_command(*command: object) -> None:
    path = f"{PREFIX / 'bin'}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "VIRTUAL_ENV": str(PREFIX)}
    subprocess.run(list(map(str, command)), check=True, env=environment, stdout=subprocess.DEVNULL)


def build_message_package(name: str, messages: dict[str, str], source: Path) -> None:
    (source / "msg").mkdir()
    for message, definition in messages.items():
        (source / f"msg/{message}.msg").write_text(definition + "\n")
    files = " ".join(f"msg/{message}.msg" for message in messages)
    (source / "package.xml").write_text(MANIFEST.format(name=name))
    (source / "CMakeLists.txt").write_text(CMAKE.format(name=name, files=files))
    options = (f"-DCMAKE_{variable}={PREFIX}" for variable in ("PREFIX_PATH", "INSTALL_PREFIX"))
    run_command(
        "cmake", "-Wno-dev", "-S", source, "-B", source / "build", "-DBUILD_TESTING=OFF", *options
    )
    run_command(
        "cmake", "--build", source / "build", "--target", "install", "--parallel", os.cpu_count()
    )


def main() -> None:
    if sys.prefix == sys.base_prefix:
        sys.exit("Run this in a virtual environment, as `make test` does.")
    wheels = (f"ros-jazzy-{name}" for name in WHEELS)
    run_command(sys.executable, "-m", "pip", "install", "--quiet", "cmake<4", "catkin_pkg", *wheels)
    for file in (PREFIX / "share").rglob("*.cmake"):  # remove the wheel builder's absolute paths
        file.write_bytes(re.sub(rb';?/opt/python/[^;"\n]*', b"", file.read_bytes()))
    for name, messages in PACKAGES.items():
        with TemporaryDirectory() as directory:
            build_message_package(name, messages, Path(directory))


if __name__ == "__main__":
    main()
