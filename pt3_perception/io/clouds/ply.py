"""The vertices of a PLY file, in ASCII or binary. Other elements and list properties are skipped.

trimesh loads a whole file and trusts its counts, so it cannot stream a large map.
"""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO, Any, BinaryIO, Literal, NamedTuple

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.io.clouds.chunks import CloudChunks, require_file_size
from pt3_perception.io.clouds.cloud import Cloud
from pt3_perception.io.clouds.sensor_pose import make_sensor_pose
from pt3_perception.io.clouds.text_rows import open_data_lines, parse_chunks, to_declared_types

_MAX_HEADER_BYTES = 2**20
_FIRST_LINE = re.compile(rb"(?i)(?:\xef\xbb\xbf)?\s*ply[ \t]*(\r\n|\n|\r)")
_READ_ELEMENTS = ("vertex", "camera")
_POSE_PROPERTIES = tuple(
    prefix + axis for prefix in ("view_p", "x_axis", "y_axis", "z_axis") for axis in "xyz"
)
_BYTE_ORDERS: dict[str, Literal["=", "<", ">"]] = {
    "ascii": "=",
    "binary_little_endian": "<",
    "binary_big_endian": ">",
}
_TYPE_ALIASES = {
    "char": "int8",
    "uchar": "uint8",
    "short": "int16",
    "ushort": "uint16",
    "int": "int32",
    "uint": "uint32",
    "long": "int64",
    "ulong": "uint64",
    "float": "float32",
    "double": "float64",
}


class _Property(NamedTuple):
    name: str
    dtype: np.dtype[Any]
    length_dtype: np.dtype[Any] | None
    """The type of a list property's length prefix; None for a scalar property."""


class _Element(NamedTuple):
    name: str
    row_count: int
    properties: list[_Property]

    @property
    def dtype(self) -> np.dtype[Any]:
        """A row's scalar properties, packed."""
        return np.dtype([(p.name, p.dtype) for p in self.properties if p.length_dtype is None])

    @property
    def has_lists(self) -> bool:
        return any(p.length_dtype is not None for p in self.properties)


def read_ply(path: Path, chunk_size: int) -> CloudChunks:
    """Return the vertex count, and the vertices in chunks of at most `chunk_size` points."""
    elements, is_ascii, offset = _read_header(path)
    names = [element.name for element in elements]
    if "vertex" not in names:
        raise ValueError("its PLY header has no vertex element")
    vertices = elements[names.index("vertex")]
    count = vertices.row_count
    require_file_size(path, 2 * count + sum(element.row_count for element in elements), count)
    if not count:
        return 0, iter([Cloud(np.empty((1, 0), vertices.dtype))])
    has_camera = count <= chunk_size and any(map(_is_sensor_pose, elements))
    end = len(elements) if has_camera else names.index("vertex") + 1
    chunks = (_read_ascii if is_ascii else _read_binary)(path, offset, elements[:end], chunk_size)

    def read_chunks() -> Iterator[Cloud]:
        if has_camera:  # it follows the vertices
            rows = dict(chunks)
            yield Cloud(rows["vertex"][None], sensor_pose=_to_sensor_pose(rows["camera"][0]))
        else:
            yield from (Cloud(rows[None]) for name, rows in chunks if name == "vertex")

    return count, read_chunks()


def _is_sensor_pose(element: _Element) -> bool:
    has_fields = set(_POSE_PROPERTIES) <= set(element.dtype.names or ())
    return element.name == "camera" and element.row_count == 1 and has_fields


def _to_sensor_pose(camera: Array) -> Array | None:
    """Convert PCL's `camera` row, whose `x_axis` is the first row of the rotation matrix."""
    values = np.array([camera[name] for name in _POSE_PROPERTIES], np.float64)
    return make_sensor_pose(values[3:].reshape(3, 3), values[:3])


def write_points(file: IO[bytes], xyz: Array, comment: str) -> None:
    """Write (N, 3) points as float64 vertices, with a one-line ASCII `comment` in the header."""
    lines = ["ply", "format binary_little_endian 1.0", f"comment {comment}"]
    lines += [f"element vertex {len(xyz)}", *(f"property double {axis}" for axis in "xyz")]
    file.write("\n".join([*lines, "end_header\n"]).encode("ascii"))
    file.write(np.asarray(xyz, "<f8").tobytes())


def _read_header(path: Path) -> tuple[list[_Element], bool, int]:
    """Return the elements in file order, whether the data is ASCII, and the data's byte offset."""
    with path.open("rb") as file:
        content = file.read(_MAX_HEADER_BYTES)
    if (first_line := _FIRST_LINE.match(content)) is None:
        raise ValueError("it has no PLY header")
    # After a lone CR, a byte 0x0A is binary data.
    newline = rb"\r" if first_line[1] == b"\r" else rb"\r*\n"
    last_line = re.search(rb"[\r\n][ \t]*end_header[ \t]*(?:" + newline + rb"|\Z)", content)
    if last_line is None:
        raise ValueError(f"its first {_MAX_HEADER_BYTES:,} bytes have no end_header line")
    elements, encoding = list[_Element](), ""
    for line in content[first_line.end() : last_line.start()].splitlines():
        match line.decode(errors="replace").split():
            case ["format", name, _] if name in _BYTE_ORDERS:
                encoding = name
            case ["element", name, count] if encoding and count.isdecimal():
                elements.append(_Element(name, int(count), []))
            case ["property", "list", length_type, item_type, name] if elements:
                dtypes = _parse_type(item_type, encoding), _parse_type(length_type, encoding)
                elements[-1].properties.append(_Property(name, *dtypes))
            case ["property", item_type, name] if elements:
                dtype = _parse_type(item_type, encoding)
                elements[-1].properties.append(_Property(name, dtype, None))
            case ["format" | "element" | "property", *_]:
                raise ValueError(f"its PLY header has the invalid line {line[:80]!r}")
            case _:  # a comment, which some tools wrap or do not mark
                pass
    return elements, encoding == "ascii", last_line.end()


def _parse_type(name: str, encoding: str) -> np.dtype[Any]:
    if (canonical := _TYPE_ALIASES.get(name, name)) not in _TYPE_ALIASES.values():
        raise ValueError(f"its PLY header has the unknown property type {name!r}")
    return np.dtype(canonical).newbyteorder(_BYTE_ORDERS[encoding])


def _read_ascii(
    path: Path, offset: int, elements: list[_Element], chunk_size: int
) -> Iterator[tuple[str, Array]]:
    """Yield the name and the rows of the `_READ_ELEMENTS`, in chunks."""
    with open_data_lines(path, offset) as lines:
        for element in elements:
            if element.name not in _READ_ELEMENTS:
                deque(islice(lines, element.row_count), maxlen=0)
                continue
            parse = partial(_parse_ascii_rows, element=element)
            for rows in parse_chunks(lines, parse, chunk_size, element.row_count):
                yield element.name, to_declared_types(rows, element.dtype)


def _parse_ascii_rows(lines: list[str], element: _Element) -> Array:
    """Parse as float64, since some writers put `255.0` in integer properties."""
    if element.has_lists:
        lines = [_drop_ascii_lists(line, element) for line in lines]
    values = np.loadtxt(lines, ndmin=2, comments=None)
    if values.shape != (len(lines), len(element.dtype.names or ())):
        raise ValueError(f"expected one value for each property of {element.name}")
    return values


def _drop_ascii_lists(line: str, element: _Element) -> str:
    values, index, scalars = line.split(), 0, []
    for prop in element.properties:
        if prop.length_dtype is None:
            scalars.append(values[index])
        else:
            index += int(values[index])
        index += 1
    return " ".join(scalars)


def _read_binary(
    path: Path, offset: int, elements: list[_Element], chunk_size: int
) -> Iterator[tuple[str, Array]]:
    """Yield the name and the rows of the `_READ_ELEMENTS`, in chunks."""
    with path.open("rb") as file:
        file.seek(offset)
        for element in elements:
            count, dtype = element.row_count, element.dtype
            require_file_size(path, file.tell() + count * dtype.itemsize, count)
            if not element.has_lists and element.name not in _READ_ELEMENTS:
                file.seek(count * dtype.itemsize, 1)
                continue
            for first in range(0, count, chunk_size):
                row_count = min(chunk_size, count - first)
                if element.has_lists:
                    data = bytearray()
                    for _ in range(row_count):
                        data += _read_binary_row(file, element)
                else:
                    file.readinto(data := bytearray(row_count * dtype.itemsize))
                if element.name in _READ_ELEMENTS:
                    yield element.name, np.frombuffer(data, dtype)


def _read_binary_row(file: BinaryIO, element: _Element) -> bytes:
    """Read one row and return its scalar properties. List properties make rows vary in length."""
    scalars = b""
    for prop in element.properties:
        dtype = prop.dtype if prop.length_dtype is None else prop.length_dtype
        if len(data := file.read(dtype.itemsize)) < dtype.itemsize:
            raise ValueError(f"it is truncated within its {element.name} element")
        if prop.length_dtype is None:
            scalars += data
        elif (length := int(np.frombuffer(data, dtype)[0])) < 0:
            raise ValueError(f"its list property {prop.name} has length={length}")
        else:
            file.seek(length * prop.dtype.itemsize, 1)
    return scalars
