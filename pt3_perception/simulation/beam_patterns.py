"""The nominal ray directions of common LiDARs."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.simulation.sensor import make_directions

_ELEVATION_ERROR = 0.03  # degrees, per beam
_ROSETTE_RAYS = 48_000


class BeamPattern(NamedTuple):
    name: str
    elevations: tuple[tuple[int, float], ...]
    """(beam index, degrees) from the top beam down; the beams between them are evenly spaced."""
    column_count: int
    weights: tuple[float, float]
    """Relative frequency on a vehicle's roof, and handheld or on a small robot."""
    field_of_view: float = 360.0
    """Horizontal, in degrees, centered on +x."""
    is_rosette: bool = False
    """One beam traces petals in a circular field of view, in place of rows."""
    is_random: bool = False
    """Rays are spread between the top and bottom elevation, and differ from scan to scan."""

    def sample_directions(self, rng: np.random.Generator) -> Array:
        """(beams, columns, 3) unit vectors, with calibration error and a random firing phase."""
        if self.is_rosette:
            phase = np.arange(self.column_count) * 2 * np.pi / self.column_count
            radius = np.radians(self.field_of_view / 2) * np.sin(rng.uniform(150, 170) * phase)
            return make_directions(radius * np.sin(23 * phase), radius * np.cos(23 * phase))[None]
        indices, degrees = np.transpose(self.elevations)
        elevation = np.interp(np.arange(indices[-1] + 1), indices, degrees)[:, None]
        if self.is_random:
            elevation = rng.uniform(degrees[-1], degrees[0], (len(elevation), self.column_count))
        elevation += rng.normal(0, _ELEVATION_ERROR, elevation.shape)
        columns = np.arange(self.column_count) + rng.random()
        azimuth = self.field_of_view * (columns / self.column_count - 0.5)
        directions = make_directions(np.radians(elevation), np.radians(azimuth))
        return directions.reshape(-1, self.column_count, 3)


_VLP_32C = (
    (0, 15), (1, 10.33), (2, 7), (3, 4.67), (4, 3.33), (5, 2.33), (6, 1.67), (23, -4),
    (25, -5.33), (26, -6.15), (27, -7.25), (28, -8.84), (29, -11.31), (30, -15.64), (31, -25),
)  # fmt: skip
_PANDAR_64 = (
    (0, 15), (1, 11), (2, 8), (3, 5), (4, 3), (5, 2), (53, -6), (61, -14), (62, -19), (63, -25),
)  # fmt: skip
BEAM_PATTERNS = (
    BeamPattern("VLP-16", ((0, 15), (15, -15)), 1800, (12, 18)),
    BeamPattern("HDL-32E", ((0, 10.67), (31, -30.67)), 1085, (26, 12)),
    BeamPattern("VLP-32C", _VLP_32C, 1800, (10, 5)),
    BeamPattern("HDL-64E", ((0, 2), (31, -8.33), (32, -8.83), (63, -24.33)), 2000, (17, 6)),
    BeamPattern("Pandar64", _PANDAR_64, 1800, (13, 3)),
    BeamPattern("Pandar40P", ((0, 15), (1, 11), (2, 8), (3, 5), (4, 3), (5, 2), (29, -6),
                              (37, -14), (38, -19), (39, -25)), 1800, (6, 2)),
    BeamPattern("OS1-64", ((0, 16.6), (63, -16.6)), 1024, (4, 22)),
    BeamPattern("OS1-128", ((0, 22.5), (127, -22.5)), 1024, (3, 17)),
    BeamPattern("OS0-64", ((0, 45), (63, -45)), 1024, (0, 6)),
    BeamPattern("solid-state 60", ((0, 7), (149, -13)), 500, (6, 1), 60),
    BeamPattern("solid-state 120", ((0, 12.5), (124, -12.5)), 625, (3, 3), 120),
    BeamPattern("rosette 70", (), _ROSETTE_RAYS, (0, 5), 70, is_rosette=True),
)  # fmt: skip
MID_360 = BeamPattern("Mid-360", ((0, 52), (19, -7)), 1000, (0, 0), is_random=True)
"""Not among the training patterns."""


def sample_beam_pattern(rng: np.random.Generator, *, is_portable: bool) -> BeamPattern:
    weights = np.array([pattern.weights[is_portable] for pattern in BEAM_PATTERNS])
    return BEAM_PATTERNS[rng.choice(len(weights), p=weights / weights.sum())]
