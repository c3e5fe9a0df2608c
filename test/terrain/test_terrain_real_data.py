"""The terrain on real scans, with no network."""

import json

import numpy as np
import pytest
from scipy.spatial import cKDTree

import pt3_perception as pt3
from pt3_perception.core.poses import invert_transform, transform_points
from pt3_perception.core.terrain import OCCUPIED
from pt3_perception.io.trajectories import read_tum
from pt3_perception.terrain.leveling import normalize_scan

# The paved ids, and those left out: vegetation, other ground and unlabeled.
LABEL_IDS = {
    "SemanticKITTI": ((40, 44, 48, 60), (0, 1, 49, 70, 72)),
    "KITTI-360": ((7, 8, 9), (*range(7), 10, 21, 22, 65535)),
}


def read_rows(directory, pattern):
    paths = sorted((directory / "index").glob(pattern))
    return [json.loads(line) for path in paths for line in path.read_text().splitlines()]


def read_scan(path):
    return pt3.Scan(np.fromfile(path, "f4").reshape(-1, 4)[:, :3])


@pytest.mark.parametrize(
    ("dataset", "limits"), [("SemanticKITTI", (0.35, 2.6)), ("KITTI-360", (3.0, 3.8))]
)
def test_ground_error_percentages(real_data_directory, dataset, limits):
    (paved_ids, ignored_ids), counts = LABEL_IDS[dataset], np.zeros((2, 2))
    for row in read_rows(real_data_directory, "val-labels*.jsonl"):
        if row["dataset"] == dataset:
            scan = read_scan(real_data_directory / row["scan"])
            ids = np.fromfile(real_data_directory / row["labels"], "u4") & 0xFFFF
            ids[np.hypot(*scan.xyz[:, :2].T) > 40] = 0
            is_paved, is_obstacle = np.isin(ids, paved_ids), ~np.isin(ids, paved_ids + ignored_ids)
            terrain = pt3.TerrainAnalyzer.load()(scan)
            counts[0] += terrain.obstacles[is_paved].sum(), terrain.ground[is_obstacle].sum()
            counts[1] += is_paved.sum(), is_obstacle.sum()
    assert (100 * counts[0] / counts[1] <= limits).all()


def test_driven_lane_has_no_obstacle_outside_traffic(real_data_directory, shared_directory):
    poses = read_tum(shared_directory / "data/drive-lidar-poses.tum")[1]
    lines = (real_data_directory / "drive/boxes.jsonl").read_text().splitlines()
    paths = sorted((real_data_directory / "drive/velodyne").iterdir())
    analyzer = pt3.TerrainAnalyzer.load(body=(-2.7, -1.3, -2, 2.7, 1.3, 0.5))
    for index in range(70, 135):
        leveled = normalize_scan(read_scan(paths[index]), analyzer.settings)
        terrain = analyzer.update(leveled, pt3.Context(), poses[index])
        cells = np.argwhere(terrain.grid.values == OCCUPIED)[:, ::-1] + 0.5
        positions = np.pad(cells * terrain.grid.resolution, ((0, 0), (0, 1)))
        xy = transform_points(terrain.grid.scan_from_grid, positions)[:, :2]
        route = (invert_transform(poses[index]) @ poses[index:])[:, :2, 3]
        xy = xy[(cKDTree(route).query(xy, distance_upper_bound=1)[0] < 0.9) & (xy[:, 0] > 0)]
        for box in json.loads(lines[index])["boxes"]:
            cos, sin = np.cos(box["yaw"]), np.sin(box["yaw"])
            local = np.abs((xy - box["center"][:2]) @ [[cos, -sin], [sin, cos]])
            xy = xy[(local > np.array(box["size"][:2]) / 2 + 0.3).any(axis=1)]
        assert not len(xy), index
        assert not terrain.problems
