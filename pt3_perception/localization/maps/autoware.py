"""The files beside an Autoware point cloud map: its list of tiles, and its projection."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from ruamel.yaml import YAML

from pt3_perception.core.errors import InputError
from pt3_perception.core.poses import make_yaw_transform
from pt3_perception.io.clouds.files import translate_read_errors
from pt3_perception.localization.maps.georeference import Georeference, Projection

METADATA_NAME = "pointcloud_map_metadata.yaml"
PROJECTOR_NAME = "map_projector_info.yaml"

_UTM_SCALE = 0.9996
_UTM_FALSE_EASTING = 500_000.0  # m
_MGRS_LETTERS = "ABCDEFGHJKLMNPQRSTUVWXYZ"
_MGRS_SQUARE_SIZE = 100_000.0  # m
_MGRS_ROW_COUNT = 20  # after which the row letters repeat
_METERS_PER_DEGREE = 111_000.0  # of latitude


def _read_mapping(path: Path) -> Mapping[str, Any]:
    values = YAML(typ="safe", pure=True).load(path) or {}
    if not isinstance(values, Mapping):
        raise InputError(f"expected `name: value` lines, got a {type(values).__name__}")
    return values


def read_tile_names(metadata_path: Path) -> list[str]:
    """The file names in a `pointcloud_map_metadata.yaml`, whose values are the tiles' corners."""
    with translate_read_errors(metadata_path):
        entries = _read_mapping(metadata_path).items()
        return [Path(name).name for name, corner in entries if isinstance(corner, list)]


def read_projector(path: Path) -> Georeference | None:
    """The georeference in a `map_projector_info.yaml`; None for the projector type `Local`."""
    with translate_read_errors(path):
        values = _read_mapping(path)
        try:
            return _parse_projector(values)
        except KeyError as error:
            raise InputError(f"it has no key {error}") from error


def _parse_projector(values: Mapping[str, Any]) -> Georeference | None:
    projector_type = values["projector_type"]
    if projector_type in ("Local", "local"):
        return None
    if projector_type == "MGRS":
        return _parse_mgrs_grid(str(values["mgrs_grid"]))
    if projector_type not in ("LocalCartesianUTM", "LocalCartesian", "TransverseMercator"):
        raise InputError(f"unknown projector_type {projector_type!r}")
    # Autoware ignores map_origin.altitude.
    latitude, longitude = (float(values["map_origin"][key]) for key in ("latitude", "longitude"))
    if not (abs(latitude) < 90 and abs(longitude) <= 180):
        raise InputError(f"map_origin must be in degrees, got {latitude}, {longitude}")
    if projector_type == "LocalCartesianUTM":
        projection = _make_utm_projection(_find_utm_zone(latitude, longitude))
        origin = projection.project(latitude, longitude, 0)
        return Georeference(projection, make_yaw_transform(0, -origin))
    # LocalCartesian is the tangent plane, which is within 2 cm of this at 10 km.
    scale = 1.0 if projector_type == "LocalCartesian" else values.get("scale_factor", _UTM_SCALE)
    if not 0.9 < scale < 1.1:
        raise InputError(f"scale_factor must be between 0.9 and 1.1, got {scale}")
    return Georeference(Projection(latitude, longitude, scale), np.eye(4))


def _find_utm_zone(latitude: float, longitude: float) -> int:
    if 56 <= latitude < 64 and 3 <= longitude < 6:  # the standard's exception for Norway
        return 32
    if latitude >= 72 and 0 <= longitude < 42:  # and for Svalbard
        return 31 + 2 * int((longitude + 3) // 12)
    return int((longitude + 180) // 6) % 60 + 1


def _make_utm_projection(zone: int) -> Projection:
    """The zone's projection, without the false easting and northing."""
    return Projection(0.0, 6.0 * zone - 183, _UTM_SCALE)


def _parse_mgrs_grid(grid: str) -> Georeference:
    """The frame whose origin is the southwest corner of a 100 km square, such as 54SUE."""
    match = re.fullmatch(r"(\d{1,2})([C-HJ-NP-X])([A-HJ-NP-Z])([A-HJ-NP-V])", grid.upper())
    if not match or not 1 <= int(match[1]) <= 60:
        raise InputError(f"mgrs_grid must be a zone, a band and a square, as 54SUE; got {grid!r}")
    zone, (band, column, row) = int(match[1]), map(_MGRS_LETTERS.index, match.groups()[1:])
    easting = (column % 8 + 1) * _MGRS_SQUARE_SIZE - _UTM_FALSE_EASTING
    row -= 0 if zone % 2 else 5
    band_row = (8 * (band - 2) - 76) * _METERS_PER_DEGREE / _MGRS_SQUARE_SIZE  # of its middle
    row += _MGRS_ROW_COUNT * round((band_row - row) / _MGRS_ROW_COUNT)
    translation = -easting, -row * _MGRS_SQUARE_SIZE, 0
    return Georeference(_make_utm_projection(zone), make_yaw_transform(0, translation))
