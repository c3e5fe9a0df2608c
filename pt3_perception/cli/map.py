"""`pt3 map`."""

from __future__ import annotations

import sys
from collections import deque
from pathlib import Path
from tempfile import TemporaryFile

from pt3_perception.cli.terminal import reserve_outputs, show_progress
from pt3_perception.core.errors import InputError


def make_map(
    input: Path,  # noqa: A002
    /,
    *,
    out: Path,
    poses: Path | None = None,
    extend: Path | None = None,
    occupancy_grid: Path | None = None,
    topic: str | None = None,
    imu: str | None = None,
    odom: str | None = None,
    config: Path | None = None,
    namespace: str | None = None,
) -> None:
    """Build a loop-closed map of a recording, without dynamic objects.

    Args:
        input: A ROS 1 or ROS 2 bag, or a directory of cloud files.
        out: A new PCD file.
        poses: A new TUM file for each scan's pose in the map.
        extend: A map that the recording passes through. The new map holds it, in its frame.
        occupancy_grid: A new YAML file for Nav2's map_server. Its PGM is written beside it.
        topic: The bag's PointCloud2 topic, if it has several.
        imu: The bag's IMU topic, or none. By default the likeliest, which is logged.
        odom: The bag's wheel odometry topic, or none, which also ignores the odometry in TF.
        config: A parameter file, as for the nodes.
        namespace: The ROS namespace whose sections of --config apply.
    """
    from pt3_perception.io.config import read_config
    from pt3_perception.io.recording import open_recording
    from pt3_perception.io.ros.input_topics import MotionTopics

    settings = read_config(config, namespace)
    if settings.localizer is None:
        raise InputError(f"pt3 map needs the localizer, which {config} disables")
    output_paths = _list_outputs(out, poses, occupancy_grid)
    # The keyframes' file has no name, so that nothing remains of it if the process is killed.
    with (
        open_recording(input, topic, settings.frames, MotionTopics(imu, odom)) as recording,
        TemporaryFile() as keyframe_file,
    ):
        reserve_outputs(*output_paths)
        from pt3_perception.replay.mapping import MappingRun

        run = MappingRun(settings, keyframe_file, extend, makes_grid=occupancy_grid is not None)
        deque(show_progress(run.collect_keyframes(recording), recording.scan_count, "scans"), 0)
        if extend:
            deque(show_progress(run.review_poses(), len(run.collector.keyframes), "poses"), 0)
        deque(show_progress(run.compute_poses(), len(run.collector.keyframes), "loops"), 0)
        print(f"{out}: {run.save_map(out)}")
        if poses:
            run.save_poses(poses)
        if occupancy_grid:
            run.save_occupancy_grid(occupancy_grid)
    if unplaced_count := run.count_unplaced_scans():
        sys.exit(
            f"pt3: the odometry was lost, and {unplaced_count} scans could not be registered to "
            "the map"
        )


def _list_outputs(out: Path, poses: Path | None, occupancy_grid: Path | None) -> list[Path]:
    if out.suffix != ".pcd":
        raise InputError(f"--out must end in .pcd, got {out}")
    paths = [out]
    if occupancy_grid:
        if occupancy_grid.suffix not in (".yaml", ".yml"):
            raise InputError(f"--occupancy-grid must end in .yaml, got {occupancy_grid}")
        paths += [occupancy_grid, occupancy_grid.with_suffix(".pgm")]
    if poses and poses.resolve() in [path.resolve() for path in paths]:
        raise InputError(f"--poses must differ from the other output files, got {poses}")
    return [*paths, poses] if poses else paths
