"""An SVG of two registered scans, for `pt3 register --draw`."""

from __future__ import annotations

from pathlib import Path

from pt3_perception.core.arrays import Array
from pt3_perception.core.poses import invert_transform, transform_points
from pt3_perception.core.scan import Scan
from pt3_perception.models.inputs.voxelizer import HEIGHT_COLUMN
from pt3_perception.ops.downsampling import voxel_downsample
from pt3_perception.terrain.leveling import normalize_scan

_MAX_RANGE = 70  # meters
_HEIGHTS = 0.3, 8.0  # meters; the ground's rings and the canopies would hide the structure


def write_overlay(path: Path, source: Scan, target: Scan, target_from_source: Array) -> None:
    """Draw the non-ground points in bird's-eye view: `target` in blue, `source` in orange."""
    leveled_target, leveled_source = normalize_scan(target), normalize_scan(source)
    view_from_target, layers = leveled_target.leveled_from_scan, []
    for leveled, view_from_scan, color in (
        (leveled_target, view_from_target, "#3fa7ff"),
        (leveled_source, view_from_target @ target_from_source, "#ff9f1c"),
    ):
        xyz, heights = leveled.points[:, :3], leveled.points[:, HEIGHT_COLUMN]
        if not leveled.ground_problem:
            xyz = xyz[(heights > _HEIGHTS[0]) & (heights < _HEIGHTS[1])]
        xyz = transform_points(view_from_scan @ invert_transform(leveled.leveled_from_scan), xyz)
        projected = voxel_downsample(xyz * (1, -1, 0), 0.2)  # SVG's y axis points down
        dots = "".join(f"M{x:.2f} {y:.2f}h0" for x, y, _ in projected.tolist())
        layers.append(f'<path stroke="{color}" opacity="0.7" d="{dots}"/>')
    view_box = f"-{_MAX_RANGE} -{_MAX_RANGE} {2 * _MAX_RANGE} {2 * _MAX_RANGE}"
    with path.open("x") as file:
        file.write(
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="{view_box}" '
            'style="background:#14171c" stroke-width="0.2" stroke-linecap="round">'
            f"{''.join(layers)}</svg>\n"
        )
