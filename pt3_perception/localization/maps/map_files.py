"""Which files of a path make up a map, as this package and other mapping stacks lay them out."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.core.errors import InputError
from pt3_perception.core.results import UNLABELED
from pt3_perception.io.clouds.files import READERS, translate_read_errors
from pt3_perception.localization.maps import autoware
from pt3_perception.localization.maps.georeference import Georeference
from pt3_perception.localization.maps.map_format import read_metadata, verify_checksum

_CHUNK_SIZE = 2_000_000  # points
_SUFFIX_GROUPS = (
    (".pcd", ".ply", ".las", ".laz"),
    (".xyz", ".pts", ".asc"),
    (".bin",),
    (".npy",),
    (".csv",),
)
"""By priority. Beside files of one group, those of a later group or any other are sidecars."""
_TRAJECTORY_NAME = re.compile(
    r"traj(ectory|ectories)?|transformations?|poses?|key_?poses?([36]d)?|odom(etry)?|path"
)
"""Matches the last word of a file's name: LIO-SAM and its forks store poses as clouds."""
_COMPLETE_MAP_NAMES = ("pointcloud_map", "globalmap", "global_map", "cloudglobal")
"""Of Autoware, and of LIO-SAM and its forks, which write parts of the map and keyframes beside it.
"""
_log = logging.getLogger(__name__)


def find_map_files(path: Path) -> list[Path]:
    """`path` itself if it is a cloud file; otherwise the clouds in it that make up the map."""
    if not path.exists():
        raise InputError(f"the map {path} does not exist")
    if path.is_dir():
        files = _find_listed_tiles(path) or _find_unlisted_clouds(path)
    elif path.name == autoware.METADATA_NAME:
        files = _find_listed_tiles(path.parent)
    else:
        files = [path] if path.suffix.lower() in READERS else []
    if not files:
        raise InputError(
            f"the map {path} is not a cloud file ({', '.join(READERS)}) or a directory of them"
        )
    return files


def _list_directory(directory: Path) -> list[Path]:
    return sorted(path for path in directory.iterdir() if not path.name.startswith("."))


def _list_subdirectories(directory: Path) -> list[Path]:
    """Without those that may not be read, such as `lost+found`."""
    return [d for d in _list_directory(directory) if d.is_dir() and os.access(d, os.R_OK | os.X_OK)]


def _find_beside(path: Path, name: str) -> Path | None:
    """The file `name` in the directory `path`, or else in the directory that holds `path`."""
    directories = path, path.absolute().parent, path.resolve().parent
    return next((d / name for d in directories if (d / name).is_file()), None)


def _find_listed_tiles(directory: Path) -> list[Path]:
    """The tiles that Autoware's metadata lists; none if it describes no file of `directory`."""
    if not (metadata_path := _find_beside(directory, autoware.METADATA_NAME)):
        return []
    names = autoware.read_tile_names(metadata_path)
    directories = [directory, *_list_subdirectories(directory)]
    # Autoware's own directory wins a tie with a copy of it.
    directories.sort(key=lambda candidate: candidate.stem != _COMPLETE_MAP_NAMES[0])
    candidates = [[d / name for name in names if (d / name).is_file()] for d in directories]
    tiles = max(candidates, key=len)
    if tiles and (missing := sorted(set(names) - {tile.name for tile in tiles})):
        raise InputError(
            f"{tiles[0].parent} lacks {len(missing)} of the {len(names)} tiles that "
            f"{metadata_path} lists, such as {missing[0]}: restore them, or delete their lines"
        )
    return tiles


def _find_unlisted_clouds(directory: Path) -> list[Path]:
    """The clouds of the best format in `directory`, or else in its one subdirectory with any."""
    subdirectories = _list_subdirectories(directory)
    for subdirectory in subdirectories:
        is_complete = subdirectory.stem.lower() in _COMPLETE_MAP_NAMES
        if is_complete and (files := _find_unlisted_clouds(subdirectory)):
            return files
    for suffixes in (*_SUFFIX_GROUPS, tuple(READERS)):
        if files := _select_clouds(directory, suffixes):
            return files
        nested = [_select_clouds(subdirectory, suffixes) for subdirectory in subdirectories]
        if len(nested := list(filter(None, nested))) > 1:
            raise InputError(
                f"{directory} has clouds in {len(nested)} subdirectories, such as "
                f"{nested[0][0].parent.name} and {nested[1][0].parent.name}: give the map's"
            )
        if nested:
            return nested[0]
    return []


def _select_clouds(directory: Path, suffixes: tuple[str, ...]) -> list[Path]:
    files = [
        entry
        for entry in _list_directory(directory)
        if entry.suffix.lower() in suffixes
        and not entry.is_dir()
        and not _TRAJECTORY_NAME.fullmatch(re.split(r"[\W_]", entry.stem.lower())[-1])
    ]
    return [file for file in files if file.stem.lower() in _COMPLETE_MAP_NAMES] or files


def read_georeference(path: Path, files: list[Path]) -> Georeference | None:
    """That in the header of this package's map, or else in Autoware's projector file."""
    if metadata := read_metadata(files[0]):
        return metadata.georeference
    name = autoware.PROJECTOR_NAME
    projector_path = _find_beside(path, name) or _find_beside(files[0], name)
    try:
        return autoware.read_projector(projector_path) if projector_path else None
    except InputError as error:
        _log.warning("the map has no georeference, so GNSS fixes are not used: %s", error)
        return None


def read_map_chunks(files: list[Path], class_names: tuple[str, ...] = ()) -> Iterator[Array]:
    """Yield the valid points of `files` in (N, 3) float64 chunks.

    With `class_names`, a fourth column has each point's index into them, or `UNLABELED`.
    """
    for path in files:
        verify_checksum(path)
        if len(files) > 1 and not path.stat().st_size:
            _log.warning("the map's tile %s has 0 bytes, and is skipped", path)
            continue
        stored_names = metadata.class_names if (metadata := read_metadata(path)) else ()
        label_table = [
            class_names.index(n) if n in class_names else UNLABELED for n in stored_names
        ]
        with translate_read_errors(path):
            for cloud in READERS[path.suffix.lower()](path, _CHUNK_SIZE)[1]:
                rows = cloud.points.ravel()
                fields = {name.lower(): name for name in rows.dtype.names or ()}
                if not len(rows) or {"roll", "pitch", "yaw"} <= fields.keys():  # a trajectory
                    break
                if missing := [axis for axis in "xyz" if axis not in fields]:
                    raise InputError(f"it has no field {missing[0]}; it has {', '.join(fields)}")
                points = np.full((len(rows), 4 if class_names else 3), UNLABELED, np.float64)
                for column, axis in enumerate("xyz"):
                    points[:, column] = rows[fields[axis]]
                if class_names and stored_names:
                    points[:, 3] = np.take([*label_table, UNLABELED], rows["label"], mode="clip")
                xyz = points[:, :3]
                yield points.compress(np.isfinite(xyz).all(axis=1) & xyz.any(axis=1), axis=0)
