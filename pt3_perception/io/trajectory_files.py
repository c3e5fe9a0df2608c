"""Trajectory files of any common layout: TUM, EuRoC, KITTI, or a table with named columns."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from pt3_perception.core.arrays import Array
from pt3_perception.core.errors import InputError
from pt3_perception.io.text_files import open_text
from pt3_perception.io.trajectories import Trajectory, make_pose_matrix

_POSITION, _QUATERNION = ("x", "y", "z"), ("qx", "qy", "qz", "qw")
_EULER_ANGLES = ("roll", "pitch", "yaw")
_TUM_ROLES = ("stamp", *_POSITION, *_QUATERNION)
_EUROC_ROLES = ("stamp", *_POSITION, "qw", "qx", "qy", "qz")
_EUROC_COLUMN_COUNT = 17
_ROLE_PATTERNS = {  # of a column's name, in lower case and with its words joined by `_`
    "stamp": r"(.*_)?(stamp|timestamp|time|t|ts)(_?(s|secs?|seconds|ms|us|ns))?|secs?|seconds",
    "nanoseconds": r"(.*_)?(nsecs?|nanosecs?)",
    **{
        f"q{a}": rf"(.*_)?(q|quat|quaternion|ori|orientation|rot|rotation)(_.*_|_)?{a}"
        for a in "wxyz"
    },
    **{a: rf"((.*_)?(p|t|pos|pose|position|trans|translation)(_.*_|_)?)?{a}(_m)?" for a in "xyz"},
    **{name: rf"{name}(_(deg|rad)\w*)?" for name in _EULER_ANGLES},
}
_SECONDS_PER_UNIT = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3}
_MIN_EPOCH_STAMP = 1e8  # seconds: 1973. No stamp in seconds is a thousand times as great.
_MAX_NORM_ERROR = 0.05  # of a quaternion or a rotation's axes, whose digits may be rounded
_MIN_FORWARD_FRACTION = 0.9  # of a path's length along +z, for its poses to be a camera's
CAMERA_FROM_LIDAR = np.array([[0, -1, 0, 0], [0, 0, -1, 0], [1, 0, 0, 0], [0, 0, 0, 1]], float)
_log = logging.getLogger(__name__)


class _Table(NamedTuple):
    column_names: list[str]
    """From the last line before the data, with their units; empty if there is no such line."""
    is_header_a_comment: bool
    rows: list[list[str]]
    has_commas: bool

    def parse_columns(self, indices: list[int]) -> Array:
        values = np.array([[row[index] for index in indices] for row in self.rows], float)
        if not (is_finite := np.isfinite(values).all(axis=1)).all():
            raise ValueError(f"pose {is_finite.argmin() + 1} has a value that is not finite")
        return values


def read_trajectory(path: Path) -> Trajectory:
    """Read the sensor's poses. A header decides the layout, and otherwise the column count."""
    try:
        table = _read_table(path)
        roles = _find_roles(table.column_names, len(table.rows[0]))
        if roles is None and len(table.rows[0]) in (12, 13, 16):
            return _parse_matrices(table, path)
        return _parse_columns(table, roles or _assume_roles(table))
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read the trajectory {path}: {error}") from error


def _read_table(path: Path) -> _Table:
    header, rows, has_commas = "", list[list[str]](), False
    with open_text(path) as file:
        for line_number, line in enumerate(map(str.strip, file), 1):
            content = line.partition("#")[0]
            if not rows and not re.match(r'"?[-+.\d]', content):
                header = line or header
            elif content:
                has_commas |= "," in content
                rows.append(re.split(r"\s*[,;]\s*|\s+", content.replace('"', "").strip(" ,;\t")))
                if len(rows[-1]) != len(rows[0]):
                    raise ValueError(
                        f"line {line_number} has {len(rows[-1])} columns, "
                        f"and the first pose has {len(rows[0])}"
                    )
    if not rows:
        raise ValueError("it has no line of numbers")
    names = re.sub(r"\s*[\[(](.*?)[\])]", r"_\1", header.lstrip("#% ").lower())
    column_names = ["_".join(re.findall(r"[a-z\d]+", name)) for name in _split_header(names)]
    if is_comment := header.startswith("#"):  # it may have words before the names
        column_names = column_names[-len(rows[0]) :]
    return _Table(column_names if header else [], is_comment, rows, has_commas)


def _split_header(line: str) -> list[str]:
    """Split at commas or semicolons if `line` has any, and otherwise at white space."""
    line = line.strip(" ,;\t")
    return re.split(r"\s*[,;]\s*", line) if re.search("[,;]", line) else line.split()


def _find_roles(column_names: list[str], column_count: int) -> dict[str, int] | None:
    """The column index of each role, if the names give a position and a rotation."""
    roles: dict[str, int] = {}
    for index, name in enumerate(column_names):
        matches = (
            r for r, pattern in _ROLE_PATTERNS.items() if re.fullmatch(f"{pattern}(_m)?", name)
        )
        # `rostopic echo -p` writes the receive time before the header's stamp.
        if (role := next(matches, None)) and (role not in roles or "header_stamp" in name):
            roles[role] = index
    has_rotation = roles.keys() >= {*_QUATERNION} or roles.keys() >= {*_EULER_ANGLES}
    if not (has_rotation and roles.keys() >= {*_POSITION}):
        return None
    if max(roles.values()) >= column_count:
        raise ValueError(f"its header names {len(column_names)} columns for {column_count} values")
    return roles


def _assume_roles(table: _Table) -> dict[str, int]:
    """The roles of a table that does not name them."""
    column_count = len(table.rows[0])
    advice = "name the columns in a first line, such as timestamp,x,y,z,qx,qy,qz,qw"
    if table.column_names and not table.is_header_a_comment:
        raise ValueError(f"its header has no position and rotation: {advice}")
    if column_count == _EUROC_COLUMN_COUNT:
        return {role: index for index, role in enumerate(_EUROC_ROLES)}
    if column_count != len(_TUM_ROLES):
        raise ValueError(f"it has {column_count} columns, not TUM's 8 or KITTI's 12: {advice}")
    if table.has_commas and float(table.rows[0][0]) > 1e3 * _MIN_EPOCH_STAMP:
        raise ValueError(f"its quaternions may be in EuRoC's order or in TUM's: {advice}")
    return {role: index for index, role in enumerate(_TUM_ROLES)}


def _parse_columns(table: _Table, roles: dict[str, int]) -> Trajectory:
    def parse(names: tuple[str, ...]) -> Array:
        return table.parse_columns([roles[name] for name in names])

    def get_name(role: str) -> str:
        return "".join(table.column_names[roles[role] : roles[role] + 1])

    if roles.keys() >= {*_QUATERNION}:
        quaternions = parse(_QUATERNION)
        if (errors := np.abs(np.linalg.norm(quaternions, axis=1) - 1)).max() > _MAX_NORM_ERROR:
            raise ValueError(f"the quaternion of pose {errors.argmax() + 1} does not have norm 1")
    else:
        angles = parse(_EULER_ANGLES)
        is_in_degrees = "deg" in get_name("yaw") or np.abs(angles).max() > 2 * np.pi + 0.01
        is_in_degrees = bool(is_in_degrees) and "rad" not in get_name("yaw")
        quaternions = Rotation.from_euler("xyz", angles, degrees=is_in_degrees).as_quat()
    poses = make_pose_matrix(parse(_POSITION), quaternions)
    if "stamp" not in roles:
        return Trajectory(None, poses)
    stamps = _convert_to_seconds(parse(("stamp",))[:, 0], get_name("stamp"))
    if "nanoseconds" in roles:
        stamps = stamps + parse(("nanoseconds",))[:, 0] / 1e9
    return Trajectory(stamps, poses)


def _convert_to_seconds(stamps: Array, column_name: str) -> Array:
    """The unit is the end of `column_name`, or follows from the stamps' size or spacing."""
    if (unit := column_name.rpartition("_")[2]) in _SECONDS_PER_UNIT:
        return stamps * _SECONDS_PER_UNIT[unit]
    for seconds_per_unit in _SECONDS_PER_UNIT.values():
        if _MIN_EPOCH_STAMP < np.median(stamps) * seconds_per_unit < 100 * _MIN_EPOCH_STAMP:
            is_seconds = np.median(stamps) < 100 * _MIN_EPOCH_STAMP
            return stamps if is_seconds else stamps * seconds_per_unit
    # A simulator's clock starts at 0, and poses are never a day apart.
    is_nanoseconds = len(stamps) > 1 and np.median(np.abs(np.diff(stamps))) > 1e5
    return stamps / 1e9 if is_nanoseconds else stamps


def _parse_matrices(table: _Table, path: Path) -> Trajectory:
    """Parse rows of a 3x4 or 4x4 matrix, with a stamp or a frame index before 3x4."""
    values = table.parse_columns(list(range(len(table.rows[0]))))
    stamps = None
    if values.shape[1] == 13:
        first_column, values = values[:, 0], values[:, 1:]
        if (first_column % 1).any() or first_column[0] > _MIN_EPOCH_STAMP:
            stamps = _convert_to_seconds(first_column, "")
    poses = _to_poses(values)
    rotations = poses[:, :3, :3]
    if np.abs(rotations @ rotations.transpose(0, 2, 1) - np.eye(3)).max() > _MAX_NORM_ERROR:
        raise ValueError(f"its {len(table.rows[0])} columns are not rows of a pose matrix")
    return Trajectory(stamps, poses @ _find_camera_from_lidar(path, poses))


def _to_poses(rows: Array) -> Array:
    return np.hstack([rows[:, :12], np.tile((0, 0, 0, 1), (len(rows), 1))]).reshape(-1, 4, 4)


def _find_calibrations(path: Path) -> Iterator[Path]:
    """Where KITTI keeps the calibration of `sequences/NN/poses.txt` and of `poses/NN.txt`."""
    if path.name == "poses.txt":
        yield path.parent / "calib.txt"
    yield path.resolve().parent.parent / "sequences" / path.stem / "calib.txt"


def _find_camera_from_lidar(path: Path, poses: Array) -> Array:
    """KITTI's own poses are its camera's. Identity if `poses` are not."""
    for calibration_path in filter(Path.exists, _find_calibrations(path)):
        with open_text(calibration_path) as file:
            if len(values := file.read().partition("Tr:")[2].split()[:12]) == 12:
                return np.asarray(_to_poses(np.array([values], float))[0])
    steps = (np.linalg.inv(poses[:-1]) @ poses[1:])[:, :3, 3]
    if steps[:, 2].sum() <= _MIN_FORWARD_FRACTION * max(np.linalg.norm(steps, axis=1).sum(), 1):
        return np.eye(4)
    _log.warning(
        "the poses in %s move along +z, so they are read as a camera's. With no calib.txt, the "
        "LiDAR is assumed to be at the camera, with x forward and z up",
        path,
    )
    return CAMERA_FROM_LIDAR
