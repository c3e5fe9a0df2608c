"""Voxel shapes: a PLY file of the voxel centers, and a preview image."""

from __future__ import annotations

import re
from pathlib import Path
from urllib.parse import quote, unquote

import numpy as np
from PIL import Image, ImageDraw

from pt3_perception.core.arrays import Array
from pt3_perception.core.atomic_files import write_atomically
from pt3_perception.io.clouds import ply

_IMAGE_SIZE = 512
_PROJECTION = np.array(
    [[-0.57, 0.82, 0], [0.38, 0.26, -0.89]]
)  # orthographic, from front left, above
_FACE_COLORS = (0x2F7DBF, 0x3FA7FF, 0xA5D6FF)
_FACE_CORNERS = np.array([[1, 0, 0], [1, 1, 0], [1, 1, 1], [1, 0, 1]])


def write_voxels(path: Path, xyz: Array, class_name: str) -> None:
    """Write the (N, 3) voxel centers as a PLY file, with `class_name` in a header comment."""
    with write_atomically(path) as file:
        ply.write_points(file, xyz, f"class {quote(class_name)}")


def read_class_name(path: Path) -> str:
    """Return the class name that `write_voxels` stored, or an empty string."""
    with path.open("rb") as file:
        match = re.search(rb"\ncomment class (\S+)", file.read(256))
    return unquote(match[1]) if match else ""


def render_voxels(*grids: Array) -> Image.Image:
    """Render cubic boolean occupancy grids side by side, with the painter's algorithm."""
    image = Image.new("RGB", (_IMAGE_SIZE * len(grids), _IMAGE_SIZE), "#14171c")
    draw = ImageDraw.Draw(image)
    for grid_index, grid in enumerate(grids):
        faces: list[tuple[int, list[list[float]], int]] = []
        for axis, color in enumerate(_FACE_COLORS):
            is_exposed = ~np.roll(np.pad(grid, (0, 1)), -1, axis)[:-1, :-1, :-1]
            voxel_indices = np.argwhere(grid & is_exposed)
            corners = (voxel_indices[:, None] + np.roll(_FACE_CORNERS, axis, axis=1)) / len(
                grid
            ) - 0.5
            pixels = (corners @ _PROJECTION.T * 0.7 + (grid_index + 0.5, 0.5)) * _IMAGE_SIZE
            faces += zip(
                voxel_indices.sum(axis=1).tolist(),
                pixels.tolist(),
                [color] * len(voxel_indices),
                strict=True,
            )
        for _, polygon, color in sorted(faces):
            draw.polygon(list(map(tuple, polygon)), f"#{color:06x}")
    return image
