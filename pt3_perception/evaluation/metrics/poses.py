"""Trajectory errors. `estimated` and `truth` are (N, 4, 4) poses of the same N scans."""

from __future__ import annotations

import numpy as np
from scipy.spatial.transform import Rotation

from pt3_perception.core.arrays import Array
from pt3_perception.core.poses import invert_transform
from pt3_perception.evaluation.metrics.definitions import ATE


def compute_drift(estimated: Array, truth: Array) -> Array:
    """(N,) position errors in meters, with the first poses aligned."""
    a, b = ((invert_transform(poses[0]) @ poses)[:, :3, 3] for poses in (estimated, truth))
    return np.asarray(np.linalg.norm(a - b, axis=1))


def compute_absolute_errors(estimated: Array, truth: Array) -> Array:
    """(N,) position errors in meters, after the least-squares rigid alignment (Kabsch)."""
    a, b = (poses[:, :3, 3] - poses[:, :3, 3].mean(axis=0) for poses in (estimated, truth))
    u, _, vt = np.linalg.svd(a.T @ b)
    u[:, 2] *= np.sign(np.linalg.det(u @ vt))
    return np.asarray(np.linalg.norm(a @ u @ vt - b, axis=1))


def _compute_relative_errors(estimated: Array, truth: Array) -> tuple[Array, Array]:
    """(N - 1,) errors of the motion between consecutive poses, in meters and in degrees."""
    motions, true_motions = (np.linalg.inv(poses[:-1]) @ poses[1:] for poses in (estimated, truth))
    errors = np.linalg.inv(true_motions) @ motions
    angles = Rotation.from_matrix(errors[:, :3, :3]).magnitude()
    return np.linalg.norm(errors[:, :3, 3], axis=1), np.degrees(angles)


def compute_pose_scores(estimated: Array, truth: Array) -> dict[str, float]:
    """The RMS of ATE and RPE, the maximum drift, and the pose count."""
    errors = {ATE.key: compute_absolute_errors(estimated, truth)}
    if len(estimated) > 1:
        errors["RPE (m)"], errors["RPE (degrees)"] = _compute_relative_errors(estimated, truth)
    return {key: float(np.sqrt(np.mean(values**2))) for key, values in errors.items()} | {
        "worst drift (m)": float(compute_drift(estimated, truth).max()),
        "compared": len(estimated),
    }
