"""Pasting objects into a view at its sensor's resolution, occluding and occluded."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from pt3_perception.core.arrays import Array
from pt3_perception.models.inputs.voxelizer import HEIGHT_COLUMN, INTENSITY_COLUMN
from pt3_perception.ops.jit import inlined, kernel
from pt3_perception.single_object.object_extraction import compute_footprint_excess
from pt3_perception.terrain.ground import interpolate_ground_height
from pt3_perception.training.augmentation.object_bank import ObjectBank, ObjectSample
from pt3_perception.training.augmentation.transforms import View


@dataclass(frozen=True)
class _Placement:
    attempt_count: int = 3
    ranges: tuple[float, float] = (2.0, 62.0)
    """Meters from the sensor."""
    range_factors: tuple[float, float] = (0.3, 1.35)
    """Limits of the new range over the original one, which keep the viewpoint plausible."""
    max_sparsity: float = 1.3
    """An object's beams may lie this many times as far apart as the view's own."""
    group_probability: float = 0.4
    """Of placing a pedestrian beside the previously pasted object."""
    group_std: float = 0.9
    """Meters."""
    child_probability: float = 0.08
    long_truck_probability: float = 0.4
    max_stretched_length: float = 16.0
    """Meters."""
    truncation_probability: float = 0.2
    """Of truncating an object with no box at a person's height, as a hard negative."""
    sinking_probability: float = 0.15
    """The ground estimate rises where no ground is seen, which lowers the objects there."""
    min_point_counts: tuple[int, int] = (4, 7)
    """Of an object with no box, and with one: in real scans a few points are seldom a road user."""
    min_visible_fraction: float = 0.35
    max_collision_count: int = 2
    """Scene points that may lie within an object's footprint."""
    obstacle_heights: tuple[float, float] = (0.3, 2.2)
    """Meters above the ground between which a scene point can collide."""
    min_pixel_width: float = math.radians(0.3)


_PLACEMENT = _Placement()
_MIN_HEIGHT = 0.08  # meters: lower points of an object are the ground under it
_MAX_SLOPE = 1.5
_SENSOR_BOX = np.array([0, 0, 0, 1.5, 1.5, 1, 0], np.float32)
_Projection = tuple[float, float, float, float, float, float]
"""Sensor height, lowest slope, slope per row, bearing, half-angle, and radians per column."""


def paste_objects(
    bank: ObjectBank, view: View, points: Array, per_radian: dict[str, float], rng: Generator
) -> tuple[Array, list[ObjectSample]]:
    """Return which of the view's `points` stay visible, and the objects placed among them.

    `per_radian` is the mean number of objects of each of the bank's classes.
    """
    counts = rng.poisson(np.array(list(per_radian.values())) * 2 * view.half_angle)
    if not counts.any():
        return np.ones(len(points), bool), []
    range_image = _RangeImage(view, points)
    for name in rng.permutation(np.repeat(list(per_radian), counts)).tolist():
        for _ in range(_PLACEMENT.attempt_count):
            if range_image.try_paste(name, bank.draw_object(name, rng), rng):
                break
    return range_image.get_visibility(), range_image.objects


class _RangeImage:
    """A view as a range image whose rows are its beams, and the objects pasted so far."""

    def __init__(self, view: View, points: Array) -> None:
        self.objects: list[ObjectSample] = []
        self._view, self._pattern = view, view.pattern
        pattern = self._pattern
        min_slope, max_slope = np.clip(pattern[3:], -_MAX_SLOPE, _MAX_SLOPE).tolist()
        pixel_width = max(pattern.column_spacing, _PLACEMENT.min_pixel_width)
        self._projection: _Projection = (
            pattern.sensor_height,
            min_slope,
            pattern.beam_spacing,
            float(view.bearing),
            float(view.half_angle),
            pixel_width,
        )
        row_count = int((max_slope - min_slope) / pattern.beam_spacing) + 1
        shape = row_count, int(2 * view.half_angle / pixel_width) + 1
        self._depth, self._object_depth = np.full((2, *shape), np.inf, np.float32)
        self._pixels, self._ranges = _render_scene(points, self._projection, self._depth)
        low, high = _PLACEMENT.obstacle_heights
        heights = points[:, HEIGHT_COLUMN]
        is_obstacle = (heights > low) & (heights < high)
        self._obstacles = np.stack([points[:, axis].compress(is_obstacle) for axis in range(2)])
        self._boxes = np.vstack([_SENSOR_BOX, view.sample.boxes])

    def get_visibility(self) -> Array:
        object_ranges = self._object_depth.ravel().take(self._pixels)
        return np.asarray((self._pixels < 0) | (self._ranges < object_ranges))

    def try_paste(self, name: str, source: ObjectSample, rng: Generator) -> bool:
        x, y, z, length, width, height, yaw = source.box.tolist()
        source_range = max(math.hypot(x, y), 1.0)
        beam_ratio = source.pattern.beam_spacing / self._pattern.beam_spacing
        if not (position := self._draw_position(name, source_range, beam_ratio, rng)):
            return False
        distance, bearing = position
        scale = _draw_scale(name, source, rng)
        sign = 1 if rng.random() < 0.5 else -1
        z_offset = rng.normal(0.02, 0.05)
        if rng.random() < _PLACEMENT.sinking_probability:
            z_offset -= rng.uniform(0, 0.35)
        # The same side faces the sensor.
        new_yaw = bearing + sign * (yaw - math.atan2(y, x)) + rng.normal(0, 0.1)
        center = distance * math.cos(bearing), distance * math.sin(bearing), z * scale[2] + z_offset
        size = length * scale[0], width * scale[1], height * scale[2]
        box = np.array([*center, *size, new_yaw], np.float32)
        if (
            _overlaps_any(box, self._boxes)
            or _count_inside(box, self._obstacles) > _PLACEMENT.max_collision_count
        ):
            return False
        max_height = math.inf
        if source.box_name is None and rng.random() < _PLACEMENT.truncation_probability:
            max_height = rng.uniform(1.0, 2.2)
        ground_z = float(interpolate_ground_height(self._view.sample.ground_field, box[None])[0])
        gain = math.exp(rng.normal(0, 0.3))
        points = _transform_object(
            source.points, source.box, box, (scale[0], sign * scale[1], scale[2]), ground_z, gain
        )
        range_ratio = source_range / distance
        column_ratio = source.pattern.column_spacing / self._pattern.column_spacing
        rows = _render_object(
            points,
            max_height,
            self._projection,
            (beam_ratio * range_ratio, column_ratio * range_ratio, self._pattern.column_spacing),
            (_PLACEMENT.min_point_counts[bool(source.box_name)], _PLACEMENT.min_visible_fraction),
            self._depth,
            self._object_depth,
        )
        if len(rows):
            points, bitmask = points.take(rows, axis=0), source.class_bitmask.take(rows)
            self.objects.append(ObjectSample(source.box_name, box, points, bitmask, self._pattern))
            self._boxes = np.concatenate([self._boxes, box[None]])
        return bool(len(rows))

    def _draw_position(
        self, name: str, source_range: float, beam_ratio: float, rng: Generator
    ) -> tuple[float, float] | None:
        """Draw a range and a bearing at which the object is about as dense as the view, or denser.

        `beam_ratio` is the beam spacing of the object's sensor over that of the view.
        """
        min_factor = max(beam_ratio / _PLACEMENT.max_sparsity, _PLACEMENT.range_factors[0])
        max_factor = max(_PLACEMENT.range_factors[1], 1.3 * min_factor)
        near = max(source_range * min_factor, _PLACEMENT.ranges[0])
        far = min(source_range * max_factor, _PLACEMENT.ranges[1])
        if near > far:
            return None
        if name == "pedestrian" and self.objects and rng.random() < _PLACEMENT.group_probability:
            x, y = (self.objects[-1].box[:2] + rng.normal(0, _PLACEMENT.group_std, 2)).tolist()
            if math.hypot(x, y) > near:
                return math.hypot(x, y), math.atan2(y, x)
        bearing = self._view.bearing + rng.uniform(-0.92, 0.92) * self._view.half_angle
        return near * (far / near) ** rng.random(), float(bearing)


def _draw_scale(name: str, source: ObjectSample, rng: Generator) -> tuple[float, float, float]:
    """Draw the factors on an object's length, width and height."""
    spread = 0.25 if source.box_name is None else 0.08
    length, width, height = rng.uniform(1 - spread, 1 + spread, 3).tolist()
    if name == "truck" and rng.random() < _PLACEMENT.long_truck_probability:
        max_factor = _PLACEMENT.max_stretched_length / float(source.box[3])
        length = rng.uniform(1, min(max(max_factor, 1), 1.8))
    if name == "pedestrian" and rng.random() < _PLACEMENT.child_probability:
        factor = rng.uniform(0.65, 0.9)
        return length * factor, width * factor, height * factor
    return length, width, height


@kernel
def _overlaps_any(box: Array, others: Array) -> bool:
    """Test the footprints for a separating axis."""
    for index in range(len(others)):
        other = others[index]
        cos, sin = abs(np.cos(box[6] - other[6])), abs(np.sin(box[6] - other[6]))
        x, y, is_separated = other[0] - box[0], other[1] - box[1], False
        for a, b in ((box, other), (other, box)):
            along, across = x * np.cos(a[6]) + y * np.sin(a[6]), y * np.cos(a[6]) - x * np.sin(a[6])
            is_separated |= 2 * abs(along) > a[3] + cos * b[3] + sin * b[4]
            is_separated |= 2 * abs(across) > a[4] + sin * b[3] + cos * b[4]
        if not is_separated:
            return True
    return False


@kernel
def _count_inside(box: Array, xy: Array) -> int:
    """Count the points within 0.1 m of the footprint. `xy` is (2, N), which vectorizes."""
    cos, sin, center_x, center_y, count = np.cos(box[6]), np.sin(box[6]), box[0], box[1], 0
    half_length, half_width = (box[3:5] / 2 + 0.1).astype(np.float32)
    for index in range(xy.shape[1]):
        x, y = xy[0, index] - center_x, xy[1, index] - center_y
        count += compute_footprint_excess(x, y, cos, sin, half_length, half_width) < 0
    return count


@kernel
def _transform_object(
    points: Array,
    source_box: Array,
    box: Array,
    scale: tuple[float, float, float],
    ground_z: float,
    gain: float,
) -> Array:
    """Return `points` moved from `source_box` to `box`, with `gain` on the intensity's odds."""
    transformed = np.empty((len(points), 5), np.float32)
    source_cos, source_sin = np.cos(source_box[6]), np.sin(source_box[6])
    cos, sin = np.cos(box[6]), np.sin(box[6])
    for row in range(len(points)):
        x, y = points[row, 0] - source_box[0], points[row, 1] - source_box[1]
        along = (source_cos * x + source_sin * y) * scale[0]
        across = (source_cos * y - source_sin * x) * scale[1]
        height = (points[row, HEIGHT_COLUMN] - source_box[2]) * scale[2] + box[2]
        transformed[row, 0] = box[0] + cos * along - sin * across
        transformed[row, 1] = box[1] + sin * along + cos * across
        transformed[row, 2], transformed[row, HEIGHT_COLUMN] = ground_z + height, height
        value = points[row, INTENSITY_COLUMN] if points[row, INTENSITY_COLUMN] >= 0 else 0.5
        transformed[row, INTENSITY_COLUMN] = value * gain / (value * gain + 1 - value)
    return transformed


@inlined
def _project(
    points: Array, row: int, projection: _Projection, image: Array
) -> tuple[int, float, float, float]:
    """Return a point's flat pixel index (-1 outside `image`), image row, angle and range."""
    sensor_height, min_slope, row_step, bearing, half_angle, column_step = projection
    x, y = points[row, 0], points[row, 1]
    distance = np.sqrt(x * x + y * y) + 1e-3
    image_row = ((points[row, 2] - sensor_height) / distance - min_slope) / row_step
    angle = np.arctan2(y, x) - bearing + half_angle
    angle -= 2 * np.pi * np.floor(angle / (2 * np.pi))
    is_inside = 0 <= image_row < image.shape[0] and angle < 2 * half_angle
    pixel = int(image_row) * image.shape[1] + int(angle / column_step) if is_inside else -1
    return pixel, image_row, angle, distance


@kernel
def _render_scene(points: Array, projection: _Projection, depth: Array) -> tuple[Array, Array]:
    """Draw the points above the ground into `depth`. Return every point's pixel and range."""
    pixels, ranges = np.empty(len(points), np.int64), np.empty(len(points), np.float32)
    flat_depth = depth.ravel()
    for row in range(len(points)):
        pixel, _, _, distance = _project(points, row, projection, depth)
        pixels[row], ranges[row] = pixel, distance
        if pixel >= 0 and points[row, HEIGHT_COLUMN] > 0.3:
            flat_depth[pixel] = min(flat_depth[pixel], distance)
    return pixels, ranges


@kernel
def _render_object(
    points: Array,
    max_height: float,
    projection: _Projection,
    thinning: tuple[float, float, float],
    minimums: tuple[int, float],
    depth: Array,
    object_depth: Array,
) -> Array:
    """Return the visible rows and draw them into both images; no rows if too few are visible.

    `thinning` is the kept fraction of beams and of columns, and the column spacing in radians.
    `minimums` is the minimum visible count and fraction.
    """
    flat_depth, flat_object_depth = depth.ravel(), object_depth.ravel()
    pixels, ranges = np.full(len(points), -1, np.int64), np.empty(len(points), np.float32)
    rows, count, sampled_count, overlap_count = np.empty(len(points), np.int64), 0, 0, 0
    for row in range(len(points)):
        pixel, image_row, angle, distance = _project(points, row, projection, depth)
        if pixel < 0 or not _MIN_HEIGHT < points[row, HEIGHT_COLUMN] < max_height:
            continue
        is_sampled = image_row % 1 < thinning[0] and angle / thinning[2] % 1 < thinning[1]
        sampled_count += is_sampled
        if distance < flat_depth[pixel]:
            pixels[row], ranges[row], rows[count] = pixel, distance, row
            count += is_sampled
            overlap_count += is_sampled and flat_object_depth[pixel] < 1e9
    if count < max(minimums[0], minimums[1] * sampled_count) or overlap_count > 0.1 * count:
        return np.empty(0, np.int64)
    for index, covered in enumerate(pixels):
        if covered >= 0:
            flat_depth[covered] = min(flat_depth[covered], ranges[index])
            flat_object_depth[covered] = min(flat_object_depth[covered], ranges[index])
    return rows[:count]
