"""Rigid transforms in six degrees of freedom from correspondences that are mostly wrong.

RANSAC's samples are guided by second-order spatial compatibility (SC²-PCR, Chen et al., CVPR
2022): two matches belong together if many others keep their distances to both.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.models.flat.network import Matches
from pt3_perception.ops.jit import kernel


@dataclass(frozen=True)
class _RansacConfig:
    max_match_count: int = 1600
    """Correspondences that are kept. The time is quadratic in it."""
    seed_count: int = 160
    sample_size: int = 24
    """Matches that are fitted for each seed."""
    min_inlier_count: int = 6


_RANSAC = _RansacConfig()


class Hypothesis(NamedTuple):
    pose: Array
    """4x4, from the source to the target."""
    inlier_count: int
    """Distinct source points that support `pose`."""


def estimate_hypotheses(matches: Matches, tolerance: float, max_count: int) -> list[Hypothesis]:
    """Up to `max_count` poses, best first. No match supports more than one of them.

    `tolerance` (m) is the largest residual of an inlier.
    """
    if len(matches.source) < _RANSAC.min_inlier_count:
        return []
    # Sample in proportion to the root of the confidence, without replacement.
    keys = np.random.default_rng(0).exponential(size=len(matches.source))
    rows = np.argsort(keys / np.sqrt(matches.confidence + 1e-30))[: _RANSAC.max_match_count]
    fitter = _RigidFitter(matches.source[rows], matches.target[rows])
    weights = _sample_consensus_sets(fitter.source, fitter.target, matches.patch[rows], tolerance)
    for scale in (2.0, 1.5, 1.0):
        weights = fitter.compute_residuals(fitter.fit(weights)) < (scale * tolerance) ** 2
    poses = fitter.fit(weights)
    residuals = fitter.compute_residuals(poses)
    is_inlier = residuals < tolerance**2
    source_ids = np.unique(fitter.source @ (1, np.e, np.pi), return_inverse=True)[1]
    hypotheses, is_unused = list[Hypothesis](), np.ones(len(rows), bool)
    while len(hypotheses) < max_count:
        counts = _count_distinct(is_inlier & is_unused, source_ids)
        if counts[best := counts.argmax()] < _RANSAC.min_inlier_count:
            break
        hypotheses.append(Hypothesis(fitter.uncenter_pose(poses[best]), int(counts[best])))
        is_unused &= residuals[best] > (2 * tolerance) ** 2
    return hypotheses


def _sample_consensus_sets(source: Array, target: Array, patches: Array, tolerance: float) -> Array:
    """(seeds, M) weights: each seed's most compatible matches, by how well these agree."""
    compatibility = _compute_compatibility(
        source.T.astype("f4", "C"), target.T.astype("f4", "C"), np.float32(tolerance)
    )
    order = np.argsort(-compatibility.sum(axis=1), kind="stable")
    is_first = np.zeros(len(order), bool)  # each patch pair gives a seed before any gives two
    is_first[np.unique(patches[order], return_index=True)[1]] = True
    seeds = np.concatenate([order[is_first], order[~is_first]])[: _RANSAC.seed_count]
    scores = compatibility[seeds] * (compatibility[seeds] @ compatibility)
    seed_rows, size = np.arange(len(seeds))[:, None], min(_RANSAC.sample_size, len(order))
    scores[seed_rows, seeds[:, None]] = np.inf
    members = np.argpartition(-scores, size - 1, axis=1)[:, :size]
    local = compatibility[members[:, :, None], members[:, None]]
    local, eigenvectors = local * (local @ local), np.ones((len(seeds), size, 1), np.float32)
    for _ in range(5):
        eigenvectors = local @ eigenvectors
        eigenvectors /= eigenvectors.max(axis=1, keepdims=True) + 1e-9
    weights = np.zeros(scores.shape)
    weights[seed_rows, members] = eigenvectors[..., 0] ** 4
    return weights


class _RigidFitter:
    """Many weighted Kabsch fits to one set of matches. Poses are (K, 3, 4), of centered points."""

    def __init__(self, source: Array, target: Array) -> None:
        self._centers = source.mean(axis=0), target.mean(axis=0)
        self.source, self.target = p, q = source - self._centers[0], target - self._centers[1]
        products = (q[:, :, None] * p[:, None]).reshape(-1, 9)
        self._moments = np.hstack([products, p, q])
        self._squared_norms = (p * p + q * q).sum(axis=1)

    def fit(self, weights: Array) -> Array:
        means = weights @ self._moments / (weights.sum(axis=1, keepdims=True) + 1e-12)
        p, q = means[:, 9:12, None], means[:, 12:, None]
        u, _, vt = np.linalg.svd(means[:, :9].reshape(-1, 3, 3) - q * p.swapaxes(1, 2))
        u[:, :, 2] *= np.linalg.det(u @ vt)[:, None]
        rotations = u @ vt
        return np.concatenate([rotations, q - rotations @ p], axis=2)

    def compute_residuals(self, poses: Array) -> Array:
        """(K, M) squared distances, as one matrix product."""
        rotations, translations = poses[:, :, :3], poses[:, :, 3]
        rotated_back = np.einsum("kij,ki->kj", rotations, translations)
        factors = 2 * np.hstack([-rotations.reshape(-1, 9), rotated_back, -translations])
        residuals = factors @ self._moments.T + self._squared_norms
        return np.asarray(residuals + (translations**2).sum(axis=1, keepdims=True))

    def uncenter_pose(self, pose: Array) -> Array:
        result = np.vstack([pose, (0, 0, 0, 1)])
        result[:3, 3] += self._centers[1] - pose[:, :3] @ self._centers[0]
        return result


@kernel
def _compute_compatibility(source: Array, target: Array, tolerance: np.float32) -> Array:
    """(M, M) float32: 1 if two of the (3, M) matches have the same length in both clouds.

    Near matches always do, so they get 0.
    """
    count = source.shape[1]
    compatibility = np.empty((count, count), np.float32)
    for i in range(count):
        x, y, z = source[0, i], source[1, i], source[2, i]
        u, v, w = target[0, i], target[1, i], target[2, i]
        for j in range(count):
            dx, dy, dz = source[0, j] - x, source[1, j] - y, source[2, j] - z
            du, dv, dw = target[0, j] - u, target[1, j] - v, target[2, j] - w
            a, b = np.sqrt(dx * dx + dy * dy + dz * dz), np.sqrt(du * du + dv * dv + dw * dw)
            compatibility[i, j] = (abs(a - b) < tolerance) & (a > tolerance + tolerance)
    return compatibility


@kernel
def _count_distinct(masks: Array, ids: Array) -> Array:
    """For each row of the (K, M) `masks`, the number of distinct `ids` that it selects."""
    counts, last_row = np.zeros(len(masks), np.int64), np.full(len(ids), -1)
    for row in range(len(masks)):
        for i in range(len(ids)):
            if masks[row, i] and last_row[ids[i]] != row:
                counts[row], last_row[ids[i]] = counts[row] + 1, row
    return counts
