"""Rotations inside kernels, where `core/poses.py` cannot be called."""

from __future__ import annotations

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.ops.jit import kernel


@kernel
def rotate_columns(matrix: Array, x: float, y: float, z: float, column_count: int) -> None:
    """Rotate the first `column_count` columns of `matrix` in place, by a rotation vector (rad)."""
    angle = np.sqrt(x * x + y * y + z * z) + 1e-30
    first_order, second_order = np.sin(angle) / angle, 2 * (np.sin(angle / 2) / angle) ** 2
    for column in range(column_count):
        a, b, c = matrix[0, column], matrix[1, column], matrix[2, column]
        u, v, w = y * c - z * b, z * a - x * c, x * b - y * a
        matrix[0, column] = a + first_order * u + second_order * (y * w - z * v)
        matrix[1, column] = b + first_order * v + second_order * (z * u - x * w)
        matrix[2, column] = c + first_order * w + second_order * (x * v - y * u)
