"""Cold starts of a recording in a map: the real trials in the registrar's model card."""

from __future__ import annotations

from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from time import process_time

import cyclopts
import numpy as np

import pt3_perception as pt3
from pt3_perception.core.poses import compute_pose_distance, to_rotation_matrix, transform_points
from pt3_perception.io.clouds.files import read_cloud, write_pcd
from pt3_perception.io.trajectories import read_tum

MAX_ERROR = 1.0, 5.0  # meters and degrees


def run_trials(
    map_path: Path,
    recording: Path,
    /,
    *,
    poses: Path | None = None,
    first: int = 0,
    last: int | None = None,
    stride: int = 10,
    max_scans: int = 20,
    tilt: float = 0.0,
    weights: str = "default",
) -> None:
    """Start the localizer with no initial guess at every `stride`th scan.

    Args:
        map_path: A cloud file.
        recording: A bag, or a directory of scans.
        poses: A TUM file with each scan's true pose in the map. Without it the recording is from
            another place, and every pose is wrong.
        first: The index of the first scan.
        last: The index of the scan at which to stop.
        stride: Scans between two starts.
        max_scans: Scans after which a start has failed.
        tilt: Degrees by which the map is rotated, about a horizontal axis.
        weights: The registrar's weights.
    """
    tilted_from_map = np.eye(4)
    tilted_from_map[:3, :3] = to_rotation_matrix(np.radians(tilt) * np.array([0.6, 0.8, 0]))
    with TemporaryDirectory() as directory:
        points = transform_points(tilted_from_map, read_cloud(map_path).scan.xyz)
        write_pcd(path := Path(directory) / "map.pcd", points)
        localizer = pt3.Localizer.load(path, weights=weights)
    inputs = list(islice(pt3.read_recording(recording), first, last))
    true_poses = None if poses is None else tilted_from_map @ read_tum(poses)[1][first:]
    starts, scan_counts, seconds, wrong_count = range(0, len(inputs) - 1, stride), [], [], 0
    for start in starts:
        localizer.reset()
        start_time = process_time()
        for index, (scan, context) in enumerate(inputs[start : start + max_scans], start):
            if (pose := localizer(scan, context=context).transform) is None:
                continue
            if (
                true_poses is None
                or np.greater(compute_pose_distance(pose, true_poses[index]), MAX_ERROR).any()
            ):
                wrong_count += 1
            else:
                scan_counts.append(index - start + 1)
                seconds.append(process_time() - start_time)
            break
    print(f"{len(starts)} starts: {len(scan_counts)} localized, {wrong_count} wrong")
    if scan_counts:
        print(
            f"scans until the pose: median {np.median(scan_counts):g}, maximum {max(scan_counts)}; "
            f"median CPU time {np.median(seconds):.2f} s"
        )


if __name__ == "__main__":
    cyclopts.run(run_trials)
