"""`pt3 map` on real recordings."""

import numpy as np
from support import write_bag

import pt3_perception as pt3
from pt3_perception.core.poses import transform_points
from pt3_perception.io.clouds.cloud import make_header
from pt3_perception.io.ros import topics
from pt3_perception.io.trajectories import read_tum
from pt3_perception.localization.maps.map_format import read_metadata

KITTI_ANTENNA = np.array([-0.81, 0.32, -0.8])
"""The GPS/INS unit in the LiDAR's frame. The bag has no TF, so the mapper does not know it."""


def test_kitti_drive_is_georeferenced_within_3_m(real_data_directory, run_pt3, tmp_path):
    directory, entries = real_data_directory / "drive", []
    rows = np.genfromtxt(directory / "oxts.csv", delimiter=",", names=True)[::3]
    stamps = np.loadtxt(directory / "stamps_ns.txt", np.int64)[::3].tolist()
    files = sorted((directory / "velodyne").iterdir())[::3]
    for row, stamp_ns, file in zip(rows, stamps, files, strict=True):
        fix = {
            "header": make_header(stamp_ns, "lidar"),
            "status": {"status": 0, "service": 1},
            "latitude": row["lat"],
            "longitude": row["lon"],
            "altitude": row["alt"],
            "position_covariance": np.eye(3).ravel() * row["pos_accuracy"] ** 2,
            "position_covariance_type": 2,
        }
        xyz = np.fromfile(file, "f4").reshape(-1, 4)[::5, :3]
        entries += [(topics.GNSS, fix), pt3.Scan(xyz, stamp_ns=stamp_ns)]
    (config := tmp_path / "config.yaml").write_text("segmenter: false\ndetector: false\n")
    outputs = "--out", tmp_path / "map.pcd", "--poses", tmp_path / "map.tum", "--config", config
    status, printed = run_pt3("map", write_bag(tmp_path / "bag", entries), *outputs)
    assert status == 0 and "Georeferenced" in printed, printed
    georeference = read_metadata(tmp_path / "map.pcd").georeference
    errors = [
        georeference.to_map(row["lat"], row["lon"], row["alt"])
        - transform_points(pose, KITTI_ANTENNA)
        for row, pose in zip(rows, read_tum(tmp_path / "map.tum")[1], strict=True)
    ]
    assert np.linalg.norm(errors, axis=1).max() < 3
