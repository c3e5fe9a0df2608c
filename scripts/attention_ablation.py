"""FLAT with and without attention, on pairs of a drive: the ablation in the registrar's card."""

from __future__ import annotations

from collections import defaultdict
from pathlib import Path

import cyclopts
import numpy as np
import torch

import pt3_perception as pt3
from pt3_perception.core.poses import (
    compute_pose_distance,
    invert_transform,
    make_yaw_transform,
    transform_points,
)
from pt3_perception.io.trajectories import read_tum
from pt3_perception.localization.registration.ransac import estimate_hypotheses
from pt3_perception.models.flat.network import EncodedCloud
from pt3_perception.terrain.leveling import normalize_scan

MAX_ERROR = 2.0, 5.0  # meters and degrees
INLIER_DISTANCE, MATCHING_RADIUS, PAIR_COUNT = 0.9, 50.0, 12


def run_ablation(recording: Path, poses: Path, /, *, weights: str = "default") -> None:
    """Print the fraction of right matches, and the pairs whose first hypothesis is right.

    Args:
        recording: A bag, or a directory of scans.
        poses: A TUM file with each scan's true pose.
        weights: The registrar's weights.
    """
    matcher, rng = pt3.Registrar.load(weights).matcher, np.random.default_rng(0)
    scans, truth = list(pt3.read_scans(recording)), read_tum(poses)[1]
    distances = np.triu(np.linalg.norm(truth[:, None, :3, 3] - truth[:, :3, 3], axis=2))

    def encode_scan(index: int, is_narrow: bool) -> tuple[EncodedCloud | None, np.ndarray]:  # noqa: FBT001
        xyz, rotation = scans[index].xyz, make_yaw_transform(rng.uniform(0, 7))
        if is_narrow:  # 70 degrees, and a tenth of the points
            xyz = xyz[np.abs(np.arctan2(xyz[:, 1], xyz[:, 0])) < np.radians(35)]
            xyz = xyz[rng.random(len(xyz)) < 0.1]
        leveled = normalize_scan(pt3.Scan(transform_points(rotation, xyz)))
        points = leveled.points[np.hypot(*leveled.points[:, :2].T) < MATCHING_RADIUS, :4]
        world_from_leveled = truth[index] @ invert_transform(leveled.leveled_from_scan @ rotation)
        return matcher.encode(points, np.eye(3)[2]), world_from_leveled

    for is_narrow, distance in ((False, 20), (False, 40), (False, 50), (True, 20), (True, 40)):
        results, indices = defaultdict(list), np.flatnonzero(distances.max(axis=1) > distance)
        for index in indices[np.arange(PAIR_COUNT) * len(indices) // PAIR_COUNT]:
            source, world_from_source = encode_scan(index, is_narrow)
            target, world_from_target = encode_scan(
                int((distances[index] > distance).argmax()), is_narrow=False
            )
            expected = invert_transform(world_from_target) @ world_from_source
            for use_attention in (False, True):
                with torch.inference_mode():
                    matches = matcher.model(source, target, use_attention=use_attention)
                errors = np.linalg.norm(
                    transform_points(expected, matches.source) - matches.target, axis=1
                )
                is_right = any(
                    np.less(compute_pose_distance(pose, expected), MAX_ERROR).all()
                    for pose, _ in estimate_hypotheses(matches, INLIER_DISTANCE, 1)
                )
                results[use_attention].append((np.mean(errors < MAX_ERROR[0]), is_right))
        plain, attended = (np.array(results[key]) for key in (False, True))
        print(
            f"{'sparse, 70 degrees' if is_narrow else 'full view'}, {distance} m: right matches "
            f"{plain[:, 0].mean():.0%} without attention, {attended[:, 0].mean():.0%} with; "
            f"right poses {plain[:, 1].sum():g} without, {attended[:, 1].sum():g} with, "
            f"{np.maximum(plain, attended)[:, 1].sum():g} in either, of {PAIR_COUNT}"
        )


if __name__ == "__main__":
    cyclopts.run(run_ablation)
