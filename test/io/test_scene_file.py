"""`scene.jsonl` holds what the viewers draw, and the Rerun export has all of it."""

import subprocess
import sys

import numpy as np
import pytest
from synthetic_runs import make_box, make_records, write_run

import pt3_perception as pt3
from pt3_perception.core.lidars import LidarRows
from pt3_perception.core.poses import make_yaw_transform
from pt3_perception.core.results import Result
from pt3_perception.core.terrain import NEGATIVE_OBSTACLE, BlockedSector, OccupancyGrid, Terrain
from pt3_perception.io.results import run_files
from pt3_perception.io.results.scene import Scene


@pytest.fixture
def scene():
    """The second LiDAR is 2 m behind the first and faces back. Its front left is blocked."""
    grid = OccupancyGrid(np.int8([[0, 100], [-1, 0]]), 0.5, make_yaw_transform(0.3, (1, 2, 3)))
    sectors, ids = (BlockedSector(1, 0, np.pi / 2),), np.uint8([1, NEGATIVE_OBSTACLE])
    terrain = Terrain(ids, np.zeros(2), np.array([(4.0, 0, 0)]), grid, sectors)
    lidars = LidarRows(0, 1, np.eye(4)), LidarRows(1, 2, make_yaw_transform(np.pi, (-2, 0, 0)))
    scan = pt3.Scan(np.array([(1.0, 0, 0), (5, 0, -1)]))
    scene = Scene.from_result(Result(None, None, None, terrain=terrain), scan, lidars)
    return scene._replace(unknown_boxes=[make_box(3, name="unknown", track=9, velocity=(1, 0, 0))])


@pytest.fixture
def run(tmp_path, scene):
    records = make_records(2)
    records[0].scene = scene
    return write_run(tmp_path / "run", records)


def test_scene_is_read_back_in_the_scan_frame(run, scene):
    actual, empty = (record.scene for record in run_files.read_run(run))
    assert actual.grid.values.tolist() == [[0, 100], [-1, 0]]
    assert actual.grid.scan_from_grid == pytest.approx(scene.grid.scan_from_grid, abs=1e-5)
    assert actual.negative_obstacles.tolist() == [[4, 0, 0], [5, 0, -1]]
    assert actual.blocked_sectors[0][[0, 1, -2], :2].tolist() == [[-2, 0], [-17, 0], [-2, -15]]
    assert actual.unknown_boxes == scene.unknown_boxes
    assert (empty.grid, empty.unknown_boxes) == (None, [])


def test_damaged_scene_file_is_named_and_optional(run):
    (run / run_files.SCENE).write_text('{"grid": {"val')
    with pytest.raises(pt3.InputError, match=r"scene\.jsonl is damaged"):
        list(run_files.read_run(run))
    (run / run_files.SCENE).unlink()
    assert len(list(run_files.read_run(run))) == 2


def test_rerun_export_has_the_scene_and_a_blueprint(run_pt3, run, tmp_path):
    assert run_pt3("export", run, "--out", tmp_path / "run.rrd")[0] == 0
    command = sys.executable, "-m", "rerun_cli", "rrd", "print", tmp_path / "run.rrd"
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    entities = "occupancy_grid", "negative_obstacles", "blocked_sectors", "unknown_boxes"
    assert all(f"/world/sensor/{name}" in printed for name in entities)
    assert all(text in printed for text in ("/verdict", "/log", "BlueprintActivationCommand"))
