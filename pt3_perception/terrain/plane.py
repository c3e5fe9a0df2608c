"""The dominant ground plane near the sensor, by RANSAC over the lowest point of each cell."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.ops.jit import inlined, kernel

MAX_TILT_DEGREES = 35
MAX_FRACTION_BELOW = 0.2
"""With a larger `compute_fraction_below`, a plane needs returns on it to be the ground."""
_BELOW_RANGE, _BELOW_DEPTH = 20.0, 0.5  # m


class _PlaneConfig(NamedTuple):
    cell_size: float = 0.75
    """Size (m) of the cells whose lowest points are the RANSAC input."""
    cell_count: int = 64
    """Cells per side."""
    half_weight_range: float = 10.0
    """Meters at which a cell has half the weight."""
    hypothesis_count: int = 192
    inlier_distance: float = 0.12
    min_depth: float = 0.3
    """Meters below a plane, from which a cell counts against it."""
    prior_bonus: float = 0.15
    """Added to the score of the prior plane, as hysteresis. Scores are at most 1."""
    min_inlier_count: int = 12
    min_inlier_weight: float = 0.15
    """Fraction of the cells' total weight, which falls with range."""
    min_variance: float = 0.25
    """Of the inliers (m²). Collinear ones, as at the base of a wall, fit any number of planes."""
    sample_count: int = 500
    min_point_fraction: float = 0.06
    min_alternative_point_fraction: float = 0.2
    """A plane through under the first fraction of all points yields to one with over the second."""


_PLANE = _PlaneConfig()
_SAMPLES = np.random.default_rng(0).random((3, _PLANE.hypothesis_count)).T.copy()


@dataclass(frozen=True)
class Plane:
    normal: Array
    """(3,) unit vector that points up."""
    offset: float
    """Distance (m) of the plane below the origin."""

    def is_near(self, other: Plane) -> bool:
        is_parallel = self.normal @ other.normal > np.cos(0.07)
        return bool(abs(self.offset - other.offset) < 0.3 and is_parallel)

    def transform(self, pose: Array) -> Plane:
        """Return the plane in another frame, given the 4x4 `pose` from its frame to that one."""
        normal = pose[:3, :3] @ self.normal
        return Plane(normal, float(self.offset - normal @ pose[:3, 3]))


def make_level_plane(offset: float) -> Plane:
    return Plane(np.array([0, 0, 1.0]), offset)


@kernel
def find_lowest_points(points: Array, cell_size: float, cell_count: int) -> Array:
    """(cell_count, cell_count, 3): the lowest of the (N, 5) `points` per cell; inf if empty."""
    values, cells = points.reshape(-1), np.empty(len(points), np.uint32)
    scale, center = np.float32(1 / cell_size), np.float32(cell_count / 2)
    limit, outside = np.float32(cell_count), np.uint32(cell_count * cell_count)
    for i in range(len(points)):
        u, v = values[5 * i] * scale + center, values[5 * i + 1] * scale + center
        is_inside = (u >= 0) & (u < limit) & (v >= 0) & (v < limit)
        cells[i] = np.uint32(np.int32(u) * cell_count + np.int32(v)) if is_inside else outside
    lowest = np.full((outside + 1, 3), np.inf, np.float32)
    for i in range(len(points)):
        if values[5 * i + 2] < lowest[cells[i], 2]:
            for axis in range(3):
                lowest[cells[i], axis] = values[5 * i + axis]
    return lowest[:-1].reshape(cell_count, cell_count, 3)


def find_plane(points: Array, prior: Plane | None = None) -> Plane | None:
    """The ground plane near the origin, if there is one within `MAX_TILT_DEGREES` of level.

    `points` are (N, 5) float32. Another plane must fit clearly better to replace `prior`.
    """
    plane, sample = _fit_plane(points, prior), points[:: len(points) // _PLANE.sample_count + 1]
    fraction = _compute_inlier_fraction(plane, sample)
    if fraction >= _PLANE.min_point_fraction or len(sample) == len(points):
        return plane
    # Under a wet road, the lowest point of most cells is a reflection. In a sparse sample, few are.
    alternative = _fit_plane(np.ascontiguousarray(sample), None)
    min_fraction = _PLANE.min_alternative_point_fraction
    is_better = _compute_inlier_fraction(alternative, sample) > min_fraction
    return alternative if alternative and is_better and alternative.offset > 0 else plane


def _compute_inlier_fraction(plane: Plane | None, points: Array) -> float:
    if plane is None:
        return 0.0
    is_inlier = np.abs(points[:, :3] @ plane.normal + plane.offset) < _PLANE.inlier_distance
    return np.count_nonzero(is_inlier) / len(points)


def _fit_plane(points: Array, prior: Plane | None) -> Plane | None:
    cells = _list_cells(find_lowest_points(points, _PLANE.cell_size, _PLANE.cell_count))
    if cells.shape[1] < _PLANE.min_inlier_count:
        return None
    prior_row = np.zeros(4) if prior is None else np.append(prior.normal, prior.offset)
    a, b, c = _refine_plane(cells, _select_hypothesis(cells, _SAMPLES, prior_row))
    length = math.hypot(a, b, 1)
    return None if math.isnan(length) else Plane(np.array([-a, -b, 1.0]) / length, -c / length)


@kernel
def _list_cells(lowest: Array) -> Array:
    """(4, M) x, y, z and weight of the observed cells. Weights fall with range, and sum to 1."""
    flat = lowest.reshape(-1, 3)
    cells, count, total = np.empty((4, np.sum(flat[:, 2] < np.inf)), np.float32), 0, 0.0
    for i in range(len(flat)):
        x, y, z = flat[i, 0], flat[i, 1], flat[i, 2]
        if z < np.inf:
            weight = 1 / (1 + (x * x + y * y) / _PLANE.half_weight_range**2)
            cells[0, count], cells[1, count], cells[2, count], cells[3, count] = x, y, z, weight
            count, total = count + 1, total + weight
    for i in range(count):
        cells[3, i] /= total
    return cells


@kernel
def _select_hypothesis(cells: Array, samples: Array, prior: Array) -> tuple[float, ...]:
    """The normal and offset of the best plane through three cells, or `prior`'s; NaN if none."""
    cumulative_weights, count = np.cumsum(cells[3]), cells.shape[1]
    best, best_score = (np.nan, np.nan, np.nan, np.nan), -np.inf
    for sample in samples:
        a = min(np.searchsorted(cumulative_weights, sample[0]), count - 1)
        b = min(np.searchsorted(cumulative_weights, sample[1]), count - 1)
        c = min(np.searchsorted(cumulative_weights, sample[2]), count - 1)
        x0, y0, z0 = cells[0, a], cells[1, a], cells[2, a]
        x1, y1, z1 = cells[0, b] - x0, cells[1, b] - y0, cells[2, b] - z0
        x2, y2, z2 = cells[0, c] - x0, cells[1, c] - y0, cells[2, c] - z0
        x, y, z = y1 * z2 - z1 * y2, z1 * x2 - x1 * z2, x1 * y2 - y1 * x2
        scale = np.copysign(1 / (np.sqrt(x * x + y * y + z * z) + 1e-9), z)
        plane = x * scale, y * scale, z * scale, -(x * x0 + y * y0 + z * z0) * scale
        is_distinct = a != b and b != c and a != c
        if is_distinct and plane[2] > np.cos(np.radians(MAX_TILT_DEGREES)):
            score = _score_plane(cells, plane)
            best, best_score = (plane, score) if score > best_score else (best, best_score)
    plane = prior[0], prior[1], prior[2], prior[3]
    is_prior_best = prior[2] > 0 and _score_plane(cells, plane) + _PLANE.prior_bonus > best_score
    return plane if is_prior_best else best


@inlined
def _score_plane(cells: Array, plane: tuple[float, ...]) -> float:
    """The weight of the inliers, minus that of the cells over `min_depth` below `plane`."""
    x, y, z = np.float32(plane[0]), np.float32(plane[1]), np.float32(plane[2])
    offset, score, zero = np.float32(plane[3]), np.float32(0), np.float32(0)
    for i in range(cells.shape[1]):
        height, weight = cells[0, i] * x + cells[1, i] * y + cells[2, i] * z + offset, cells[3, i]
        score += weight if abs(height) < np.float32(_PLANE.inlier_distance) else zero
        score -= weight if height < np.float32(-_PLANE.min_depth) else zero
    return float(score)


@kernel
def _refine_plane(cells: Array, plane: tuple[float, ...]) -> tuple[float, float, float]:
    """Fit z = a x + b y + c by iteratively reweighted least squares; NaN without enough inliers."""
    scale = plane[2]  # the first residuals are along the normal
    a, b, c = -plane[0] / scale, -plane[1] / scale, -plane[3] / scale
    for _ in range(4):
        moments = _compute_moments(cells, (a, b, c), scale / _PLANE.inlier_distance, is_soft=True)
        mean_x, mean_y, mean_z, xx, xy, yy, xz, yz = moments
        determinant, scale = xx * yy - xy * xy, 1.0
        a, b = (xz * yy - yz * xy) / determinant, (yz * xx - xz * xy) / determinant
        c = mean_z - a * mean_x - b * mean_y
    count, weight = 0, 0.0
    for i in range(cells.shape[1]):
        is_inlier = (
            abs(cells[2, i] - a * cells[0, i] - b * cells[1, i] - c) < _PLANE.inlier_distance
        )
        count, weight = count + is_inlier, weight + is_inlier * cells[3, i]
    _, _, _, xx, xy, yy, _, _ = _compute_moments(
        cells, (a, b, c), 1 / _PLANE.inlier_distance, is_soft=False
    )
    min_variance = ((xx + yy) / 2 - np.hypot((xx - yy) / 2, xy)) * count / (count - 1)
    is_supported = count >= _PLANE.min_inlier_count and weight >= _PLANE.min_inlier_weight
    return (a, b, c) if is_supported and min_variance >= _PLANE.min_variance else (np.nan, b, c)


@kernel
def _compute_moments(
    cells: Array,
    coefficients: tuple[float, ...],
    scale: float,
    is_soft: bool,  # noqa: FBT001
) -> tuple[float, ...]:
    """The inliers' means of x, y and z, and their covariances xx, xy, yy, xz and yz.

    An inlier's residual times `scale` is under 1. If `is_soft`, it gives a Gaussian weight.
    """
    (a, b, c), total = coefficients, 0.0
    sum_x = sum_y = sum_z = xx = xy = yy = xz = yz = 0.0
    for i in range(cells.shape[1]):
        x, y, z = np.float64(cells[0, i]), np.float64(cells[1, i]), np.float64(cells[2, i])
        square = np.float32(((z - a * x - b * y - c) * scale) ** 2)
        weight = cells[3, i] * np.exp(-min(square, np.float32(60))) if is_soft else square < 1
        u, v = weight * x, weight * y
        total, sum_x, sum_y, sum_z = total + weight, sum_x + u, sum_y + v, sum_z + weight * z
        xx, xy, yy, xz, yz = xx + u * x, xy + u * y, yy + v * y, xz + u * z, yz + v * z
    mean_x, mean_y, mean_z = sum_x / total, sum_y / total, sum_z / total
    xx, xy, yy = xx / total - mean_x**2, xy / total - mean_x * mean_y, yy / total - mean_y**2
    xz, yz = xz / total - mean_x * mean_z, yz / total - mean_y * mean_z
    return mean_x, mean_y, mean_z, xx, xy, yy, xz, yz


def compute_fraction_below(points: Array, plane: Plane) -> float:
    """The fraction of the nearby `points` that are clearly under `plane`, from a sample."""
    sample = points[:: len(points) // 2000 + 1, :3]
    sample = sample[np.hypot(sample[:, 0], sample[:, 1]) < _BELOW_RANGE]
    is_below = sample @ plane.normal + plane.offset < -_BELOW_DEPTH
    return float(np.count_nonzero(is_below) / max(len(sample), 1))
