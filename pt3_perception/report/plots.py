"""The geometry of the report's SVG images: per-scan plots, and the path over the map."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from pt3_perception.core.arrays import Array

_MAX_BIN_COUNT = 400  # per plot
_MAP_CELL_COUNT = 420  # along the longer side of the map's image
_MAP_MARGIN = 40.0  # meters around the path
_MIN_STRUCTURE_HEIGHT = 0.8  # meters between the points of a cell; less may be a slope or a curb


class Plot(NamedTuple):
    """SVG paths in a unit square, whose x is the scan."""

    maximum: float
    line: str
    """A step line, which is interrupted where there is no value."""
    area: str
    gaps: str
    """Covers the scans with no value."""


def _get_bin_starts(scan_count: int) -> Array:
    return np.unique(np.arange(_MAX_BIN_COUNT) * scan_count // _MAX_BIN_COUNT)


def _find_runs(mask: Array) -> list[list[int]]:
    """The start and the stop index of each run of True in the 1D `mask`."""
    edges = np.flatnonzero(np.diff(np.pad(mask, 1).astype(np.int8)))
    return list(edges.reshape(-1, 2).tolist())


def draw_spans(is_marked: Array) -> str:
    """An SVG path over the scans that are marked. However few they are, they cover a bin."""
    starts = _get_bin_starts(len(is_marked))
    edges = np.append(starts, len(is_marked)) / len(is_marked)
    runs = _find_runs(np.logical_or.reduceat(is_marked, starts))
    return "".join(
        f"M{edges[start]:.4f} 0H{edges[stop]:.4f}V1H{edges[start]:.4f}Z" for start, stop in runs
    )


def draw_plot(series: Sequence[float], scan_count: int) -> Plot:
    """`series` is NaN, or has ended, where a scan has no value. A bin shows its maximum."""
    values = np.append(series, np.full(scan_count - len(series), np.nan))
    values[~np.isfinite(values)] = np.nan
    starts = _get_bin_starts(scan_count)
    heights, edges = np.fmax.reduceat(values, starts), np.append(starts, scan_count) / scan_count
    maximum = float(np.nan_to_num(heights).max())
    tops, lines, areas = 0.97 - 0.92 * heights.clip(0) / (maximum or 1), [], []
    for start, stop in _find_runs(~np.isnan(heights)):
        steps = "".join(f"V{tops[i]:.3f}H{edges[i + 1]:.4f}" for i in range(start, stop))
        lines.append(f"M{edges[start]:.4f} {tops[start]:.3f}{steps}")
        areas.append(f"M{edges[start]:.4f} 1{steps}V1Z")
    maximum = int(maximum) if maximum.is_integer() else maximum  # so that a count has no decimals
    return Plot(maximum, "".join(lines), "".join(areas), draw_spans(np.isnan(values)))


class MapImage(NamedTuple):
    """SVG paths in units of cells, with y down."""

    width: int
    height: int
    corner: tuple[float, float]
    """The map's x and y at the top left."""
    cell_size: float
    ground: str
    structure: str
    path: str
    gaps: str
    """Joins the poses before and after the scans that have none."""
    start: tuple[float, float]
    scale_length: float
    """Meters: a round length for the scale bar."""


def draw_map(map_points: Array | None, path: Array, has_pose: Array) -> MapImage:
    """`path` has (N, 3) rows of scan index, x and y. `has_pose` is a mask over all the scans."""
    low, high = path[:, 1:].min(axis=0) - _MAP_MARGIN, path[:, 1:].max(axis=0) + _MAP_MARGIN
    cell_size, corner = float((high - low).max()) / _MAP_CELL_COUNT, (low[0], high[1])
    width, height = np.ceil((high - low) / cell_size - 1e-6).astype(int).tolist()

    def to_cells(xy: Array) -> Array:
        return np.asarray((xy - corner) * (1, -1) / cell_size)

    points = np.empty((0, 3)) if map_points is None else map_points
    cells = to_cells(points[:, :2])
    is_inside = ((cells >= 0) & (cells < (width, height))).all(axis=1)
    indices = cells[is_inside].astype(int) @ (1, width)
    bottom, top = np.full(width * height, np.inf), np.full(width * height, -np.inf)
    np.minimum.at(bottom, indices, points[is_inside, 2].astype(float))
    np.maximum.at(top, indices, points[is_inside, 2].astype(float))
    extents = (top - bottom).reshape(height, width)
    is_structure = extents > max(_MIN_STRUCTURE_HEIGHT, cell_size / 2)

    positions, scan_indices = to_cells(path[:, 1:]), path[:, 0].astype(int)
    vertices = [f"{x:.1f} {y:.1f}" for x, y in positions.tolist()]
    is_gap = np.diff(np.cumsum(~has_pose)[scan_indices]) > 0
    segments = [f"M{start}L{end}" for start, end in pairwise(vertices)]
    return MapImage(
        width,
        height,
        (float(corner[0]), float(corner[1])),
        cell_size,
        _draw_cells((extents >= 0) & ~is_structure),
        _draw_cells(is_structure),
        "".join(segment for segment, gap in zip(segments, is_gap, strict=True) if not gap),
        "".join(segment for segment, gap in zip(segments, is_gap, strict=True) if gap),
        tuple(positions[0].round(1).tolist()),
        10.0 ** np.floor(np.log10(width * cell_size / 3)),
    )


def _draw_cells(mask: Array) -> str:
    """Horizontal strokes, one cell wide, over the True cells of the 2D `mask`."""
    return "".join(
        f"M{start} {row_index}.5H{stop}"
        for row_index, row in enumerate(mask)
        for start, stop in _find_runs(row)
    )
