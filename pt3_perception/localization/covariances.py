"""6x6 pose covariances: over position, and then rotation about that position."""

from __future__ import annotations

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.core.poses import make_cross_matrix

_SQUARED_METRIC = np.repeat([1.0, 10.0**2], 3)  # a rotation counts as its arc at 10 m
_WEAK_STD = 0.04  # m: the standard deviation at which the variance is doubled
_MAX_INFLATION = 3.0  # of a standard deviation


def move_covariance(covariance: Array, offset: Array) -> Array:
    """The covariance of a rigidly attached frame at the (3,) `offset`, in the same axes."""
    jacobian = np.eye(6)
    jacobian[:3, 3:] = -make_cross_matrix(offset)
    return np.asarray(jacobian @ covariance @ jacobian.T)


def add_correlated(a: Array, b: Array) -> Array:
    """A bound on the covariance of the sum of two errors, whatever their correlation."""
    std_a, std_b = (abs(float(c.diagonal() @ _SQUARED_METRIC)) ** 0.5 + 1e-9 for c in (a, b))
    return np.asarray((std_a + std_b) * (a / std_a + b / std_b))


def inflate_weak_directions(covariance: Array) -> Array:
    """Widen the position's covariance from ICP along the directions where it is already large.

    Few surfaces constrain those, and the scatter of so few underestimates their error.
    """
    variances, axes = np.linalg.eigh(covariance[:3, :3])
    excess = variances * np.minimum(variances / _WEAK_STD**2, _MAX_INFLATION**2 - 1)
    inflated = covariance.copy()
    inflated[:3, :3] += axes * excess @ axes.T
    return inflated


def compute_position_std(covariance: Array) -> float:
    """The standard deviation (m) of the position in its least certain direction."""
    return float(max(np.linalg.eigvalsh(covariance[:3, :3])[-1], 0) ** 0.5)
