"""From ideal ray hits to measured returns: surface detail, dropout, noise and intensity."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from pt3_perception.core.arrays import Array
from pt3_perception.core.classes import POINT_CLASSES
from pt3_perception.simulation.relief import Field, make_noise
from pt3_perception.simulation.solids import DEPTH, LABEL, REFLECTIVITY, YAW, has_label

_MIN_RANGE = 0.6
_MIN_GRAZING_SINE = 0.1  # bounds how far a bump in the ground moves a return along its ray
_DARK_REFLECTIVITY = 0.07
_ROAD, _SIDEWALK, _TERRAIN, _VEGETATION = map(
    POINT_CLASSES.index, ("road", "sidewalk", "terrain", "vegetation")
)


class Hits(NamedTuple):
    """One row for each ray that hit a solid."""

    ray_indices: Array
    solid_indices: Array
    ranges: Array
    incidence: Array
    """Cosine of the angle between the ray and the surface normal."""
    xyz: Array
    """(N, 3) in the world frame."""


class Surfaces:
    """A scene's detail that is too fine for solids: bumps, grass, stains and windows."""

    def __init__(self, rng: Generator) -> None:
        self._bumps = Field(make_noise(rng, 0.8) * 0.6 + make_noise(rng, 3) * 0.8, 0.12)
        self._patches = Field(make_noise(rng, 1.5) * 0.5 + make_noise(rng, 7) * 0.85, 0.5)
        self._roughness = np.zeros(len(POINT_CLASSES))
        """Standard deviation of height (m) for each class."""
        self._roughness[[_ROAD, _SIDEWALK]] = rng.uniform(0.0005, (0.003, 0.005))
        self._roughness[_TERRAIN] = np.exp(rng.uniform(np.log(0.003), np.log(0.025)))
        self._window_spacing = rng.uniform((1.8, 2.8), (4, 3.6))
        self._window_size = self._window_spacing * rng.uniform(0.3, (0.8, 0.6))

    def add_detail(self, rng: Generator, solids: Array, hits: Hits) -> tuple[Array, Array, Array]:
        """(N,) ranges, reflectivities and incidence cosines of `hits` on world-frame `solids`."""
        labels = solids[:, LABEL].astype(int)[hits.solid_indices]
        # Shearing by z makes the two-dimensional fields vary over upright surfaces too.
        sheared = hits.xyz[:, :2] + hits.xyz[:, 2:] * (0.9, 0.6)
        bumps, patches = self._bumps.sample(sheared), self._patches.sample(sheared)
        is_grass, noise = labels == _TERRAIN, rng.standard_normal(len(labels))
        blades = is_grass * np.abs(noise) * np.exp(0.5 * patches)
        heights = self._roughness[labels] * (bumps + blades)
        ranges = hits.ranges - heights / hits.incidence.clip(_MIN_GRAZING_SINE)
        is_foliage = (labels == _VEGETATION) & (solids[:, DEPTH] > 0)[hits.solid_indices]
        ranges += 0.09 * bumps * is_foliage
        is_leafy = is_grass | is_foliage
        variation = 0.13 * patches + 0.06 * bumps + (0.12 * is_grass + 0.3 * is_foliage) * noise
        reflectivity = solids[hits.solid_indices, REFLECTIVITY] * np.exp(variation)
        incidence = np.where(is_leafy, 0.4, hits.incidence)

        windows = self._find_windows(solids, hits)
        ranges[windows] += 0.15 / incidence[windows].clip(0.3)
        reflectivity[windows] *= 0.08
        return ranges, reflectivity, incidence

    def _find_windows(self, solids: Array, hits: Hits) -> Array:
        """Indices of the `hits` within a regular grid of windows on large buildings."""
        has_windows = has_label(solids, "building") & (solids[:, 4:7].min(axis=1) > 2.5)
        indices = np.flatnonzero(has_windows[hits.solid_indices])
        walls = solids[hits.solid_indices[indices]]
        x, y, z = (hits.xyz[indices] - walls[:, 1:4]).T
        cos, sin = np.cos(walls[:, YAW]), np.sin(walls[:, YAW])
        # One local coordinate is constant on each wall, so their sum runs along it.
        on_wall = np.column_stack([(cos - sin) * x + (cos + sin) * y, z + walls[:, 6]])
        is_window = (on_wall % self._window_spacing < self._window_size).all(axis=1)
        return np.asarray(indices[is_window])


def measure_returns(
    rng: Generator, ranges: Array, reflectivity: Array, incidence: Array, beams: Array
) -> tuple[Array, Array, Array]:
    """Apply a random receiver to (N,) arrays; `beams` is each return's beam index.

    Returns:
        The noisy ranges, the intensities in 0..1, and the mask of detected returns.
    """
    count, beam_count = len(ranges), int(beams.max(initial=0)) + 1
    range_at_10_percent = rng.uniform(60, 170)
    detection_range = range_at_10_percent * np.cbrt(10 * reflectivity * incidence)
    darkness = (1 - reflectivity / _DARK_REFLECTIVITY).clip(0)
    dropout = rng.uniform(0, 0.06) + darkness * (rng.uniform(0.55, 1.1) - 0.3 * incidence)
    is_detected = (
        (ranges > _MIN_RANGE)
        & (ranges < detection_range * rng.uniform(0.65, 1.35, count))
        & (rng.random(count) > dropout)
    )

    # Drivers compensate for range and incidence to different degrees.
    signal = (
        reflectivity
        * incidence.clip(0.02) ** rng.uniform(0, 0.45)
        * (ranges.clip(3) / 10) ** rng.uniform(-0.6, 0.25)
        * (1 - rng.uniform(0, 0.7) * (1 - ranges / 7).clip(0, 1))
    )
    signal = (signal - rng.uniform(0, 0.035)).clip(0) ** rng.uniform(0.45, 1.25)
    signal *= rng.normal(1, rng.uniform(0.02, 0.16), beam_count)[beams]
    signal *= 1 + rng.uniform(0.04, 0.22) * rng.standard_normal(count)
    intensity = (np.round(signal * rng.uniform(60, 200)) / 255).clip(0, 1)

    range_std = rng.uniform(0.004, 0.02)
    bias = rng.normal(0, range_std * rng.uniform(0.1, 0.8), beam_count)[beams]
    return ranges + bias + range_std * rng.standard_normal(count), intensity, is_detected


def compute_points(rng: Generator, directions: Array, ranges: Array, beams: Array) -> Array:
    """(N, 3) float32 sensor-frame points, with a height calibration error for each beam.

    That error makes real paving look rough, so roughness alone must not identify grass.
    """
    xyz = directions * ranges[:, None]
    xyz[:, 2] += rng.normal(0, rng.uniform(0, 0.009), beams.max() + 1)[beams]
    return np.asarray(xyz.round(rng.choice([2, 3])), np.float32)
