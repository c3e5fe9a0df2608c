"""Every layout of a trajectory gives the same poses, or an error."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from pt3_perception.core.errors import InputError
from pt3_perception.io.trajectories import make_pose_matrix
from pt3_perception.io.trajectory_files import CAMERA_FROM_LIDAR, read_trajectory

RNG = np.random.default_rng(0)
STAMPS, XYZ = 1.7e9 + np.arange(5) / 10, RNG.normal(size=(5, 3))
ROTATIONS = Rotation.from_rotvec(RNG.normal(size=(5, 3)))
XYZW, ZEROS = ROTATIONS.as_quat(), np.zeros(5)
WXYZ, POSES = np.roll(XYZW, 1, 1), make_pose_matrix(XYZ, XYZW)
EUROC_HEADER = (
    "#timestamp, p_RS_R_x [m], p_RS_R_y [m], p_RS_R_z [m], q_RS_w [], q_RS_x [], q_RS_y [], "
    "q_RS_z [], v_RS_R_x [m s^-1], v_RS_R_y [m s^-1], v_RS_R_z [m s^-1]"
)
ROSTOPIC_HEADER = "%time,field.header.seq,field.header.stamp," + ",".join(
    [*(f"field.pose.position.{a}" for a in "xyz"), *(f"field.pose.orientation.{a}" for a in "xyzw")]
)


def write_table(path, header, delimiter, *columns):
    np.savetxt(path, np.column_stack(columns), "%.9f", delimiter, header=header, comments="")
    return path


@pytest.mark.parametrize(
    ("header", "delimiter", "columns"),
    [
        ("", " ", (STAMPS, XYZ, XYZW)),
        ("", ",", (STAMPS, XYZ, XYZW)),
        ("# recorded on the test track", " ", (STAMPS, XYZ, XYZW)),
        ("# columns: timestamp tx ty tz qw qx qy qz", "\t", (STAMPS, XYZ, WXYZ)),
        (EUROC_HEADER, ",", (STAMPS * 1e9, XYZ, WXYZ, XYZ + 1)),
        ("", ",", (STAMPS * 1e9, XYZ, WXYZ, np.ones((5, 9)))),
        ("Quat W;Quat X;Quat Y;Quat Z;X (m);Y (m);Z (m);Time (ms)", ";", (WXYZ, XYZ, STAMPS * 1e3)),
        ("sec,nsec,x,y,z,qx,qy,qz,qw", ",", (STAMPS // 1, STAMPS % 1 * 1e9, XYZ, XYZW)),
        (ROSTOPIC_HEADER, ",", (STAMPS * 1e9 + 5e7, ZEROS, STAMPS * 1e9, XYZ, XYZW)),
        ("t,x,y,z,roll,pitch,yaw", ",", (STAMPS * 1e6, XYZ, ROTATIONS.as_euler("xyz"))),
        ("", " ", (STAMPS, POSES[:, :3].reshape(5, 12))),
    ],
)
def test_layout_gives_the_same_trajectory(tmp_path, header, delimiter, columns):
    trajectory = read_trajectory(write_table(tmp_path / "truth", header, delimiter, *columns))
    np.testing.assert_allclose(trajectory.stamps, STAMPS, rtol=0, atol=1e-5)
    np.testing.assert_allclose(trajectory.poses, POSES, atol=1e-6)


def test_kitti_camera_poses_become_the_lidars(tmp_path):
    expected = np.tile(np.eye(4), (5, 1, 1))
    expected[:, 0, 3] = np.arange(5)
    camera_poses = (expected @ np.linalg.inv(CAMERA_FROM_LIDAR))[:, :3].reshape(5, 12)
    trajectory = read_trajectory(write_table(tmp_path / "poses.txt", "", " ", camera_poses))
    assert not trajectory.has_stamps
    np.testing.assert_allclose(trajectory.poses, expected)
    (tmp_path / "calib.txt").write_text("Tr: 0 -1 0 0 0 0 -1 0 1 0 0 -0.25\n")
    expected[:, 0, 3] -= 0.25
    np.testing.assert_allclose(read_trajectory(tmp_path / "poses.txt").poses, expected)


@pytest.mark.parametrize(
    ("header", "columns", "message"),
    [
        ("", (STAMPS * 1e9, XYZ, WXYZ), "EuRoC's order or in TUM's"),
        ("t,x,y,z,q0,q1,q2,q3", (STAMPS, XYZ, WXYZ), "no position and rotation"),
        ("", (STAMPS, XYZW, XYZ), "norm 1"),
        ("", (XYZ, XYZ, XYZ, XYZ), "not rows of a pose matrix"),
        ("", (STAMPS, XYZ), "4 columns"),
        ("", (STAMPS, XYZ * np.nan, XYZW), "not finite"),
    ],
)
def test_ambiguous_or_invalid_table_is_refused(tmp_path, header, columns, message):
    with pytest.raises(InputError, match=message):
        read_trajectory(write_table(tmp_path / "truth.csv", header, ",", *columns))
