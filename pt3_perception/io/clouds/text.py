"""Reader for CSV and XYZ clouds, with detection of the delimiter, decimal mark and header."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from pathlib import Path

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.core.scan import MAX_POINTS
from pt3_perception.io.clouds.chunks import CloudChunks
from pt3_perception.io.clouds.cloud import INTENSITY_FIELDS, Cloud
from pt3_perception.io.clouds.columns import (
    COLUMNS_HINT,
    is_integral,
    is_stamp,
    name_columns,
    read_declared_columns,
)
from pt3_perception.io.clouds.point_times import TIME_FIELDS
from pt3_perception.io.clouds.text_rows import parse_chunks
from pt3_perception.io.text_files import iterate_lines, open_text

_NUMBER = re.compile(r"(?i)[-+]?([.,]?\d[\d.,]*(e[-+]?\d+)?|nan|inf)")
_AXIS = re.compile(r"^(?:points?(?:_m_xyz)?[:_]|pos(?:ition)?[._]?)(?:([xyz])|([012]))$")
_UNIT = re.compile(r"[(\[] ?(\w+) ?[)\]]$")
_GENERIC_NAME = re.compile(r"(?i)(?:v|x|var|col|column|field)?[_ ]?\d{1,3}")
_MISSING_POINT = re.compile(r'(?:"?\d+"?|NA)(?:[,;\t](?:NA)?| NA){2,}')  # in pandas and R
_COMMENT_MARKS = ("#", "//", "%")
_MISSING_VALUES = ("", "NA", "N/A", "null", "None")
_KNOWN_FIELDS = (*"xyz", *INTENSITY_FIELDS, *TIME_FIELDS, "ring", "label")
_MAX_HEADER_LINES, _MAX_SCAN_BYTES, _MAX_ROW_LENGTH = 100, 2**30, 2**15
_SAMPLE_ROW_COUNT = 100


def read_text(path: Path, chunk_size: int) -> CloudChunks:
    """Return no point count, and the chunks. A `chunk_size` above `MAX_POINTS` denotes a scan."""
    if chunk_size > MAX_POINTS and path.stat().st_size > _MAX_SCAN_BYTES:
        raise ValueError("its size is over 1 GiB, the limit for a scan in a text format")
    return None, _read_chunks(path, chunk_size)


def _read_chunks(path: Path, chunk_size: int) -> Iterator[Cloud]:
    with open_text(path) as file:
        lines: Iterator[str] = (
            line for line in iterate_lines(file, _MAX_ROW_LENGTH) if line.strip(" \t\x1a,;")
        )
        header_lines, first_row = _read_header(lines)
        lines = (line for line in lines if not line.startswith(_COMMENT_MARKS))
        rows = [first_row, *islice(lines, _SAMPLE_ROW_COUNT)]
        delimiter = _detect_delimiter(first_row)
        if not header_lines and _has_default_header(rows, delimiter):
            header_lines = [rows.pop(0)]
            delimiter = _detect_delimiter(rows[0])
        columns = _find_column_indices(path, header_lines, rows, delimiter)
        parse = partial(_parse_rows, delimiter=delimiter, indices=list(columns.values()))
        for values in parse_chunks(chain(rows, lines), parse, chunk_size):
            yield Cloud.from_columns(dict(zip(columns, values.T, strict=True)))


def _read_header(lines: Iterator[str]) -> tuple[list[str], str]:
    """Consume and return the lines before the first row of numbers, and that row."""
    header_lines: list[str] = []
    for line in islice(lines, _MAX_HEADER_LINES):
        tokens = _split_line(line, _detect_delimiter(line))
        has_numbers = sum(map(bool, map(_NUMBER.fullmatch, tokens))) >= 3
        if (has_numbers or _MISSING_POINT.fullmatch(line)) and line[0] not in "#/%":
            return header_lines, line
        header_lines.append(line)
    raise ValueError("it has no line of three or more numbers")


def _has_default_header(rows: list[str], delimiter: str | None) -> bool:
    """Whether the first row is 0, 1, 2 and so on, as pandas names the columns of an array."""
    tokens = _split_line(rows[0], delimiter)
    names = tokens[1:] if not tokens[0] else tokens
    is_sequence = names == [str(index) for index in range(len(names))]
    return is_sequence and len(rows) > 1 and (not tokens[0] or "." in "".join(rows))


def _detect_delimiter(line: str) -> str | None:
    """Return the delimiter, or None for white space. Any other comma is a decimal comma."""
    for delimiter in ";|":
        if delimiter in line:
            return delimiter
    is_space_delimited = len(line.split()) >= 3 and not re.search(r",\s|\s,", line)
    if "," in line and not is_space_delimited:
        return ","
    return (
        "\t"
        if line.count("\t") >= 2 and "\t\t" not in line.strip() and not line.startswith("\t")
        else None
    )


def _split_line(line: str, delimiter: str | None) -> list[str]:
    line = " ".join(line.split()) if delimiter is None else line.rstrip(delimiter + " ")
    if delimiter is None:
        line = re.sub(r" (?=[(\[])", "", line)
    tokens = next(csv.reader([line], delimiter=delimiter or " ", skipinitialspace=True), [])
    return [token.strip() for token in tokens]


def _parse_number(token: str) -> float:
    token = token.strip()
    return np.nan if token in _MISSING_VALUES else float(token.replace(",", "."))


def _parse_rows(rows: list[str], delimiter: str | None, indices: list[int]) -> Array:
    """Return the (N, len(indices)) float64 values of the columns `indices`."""
    load = partial(np.loadtxt, delimiter=delimiter, quotechar='"', usecols=indices, ndmin=2)
    with suppress(ValueError):  # a converter is several times slower, and seldom needed
        return load(rows if delimiter == "," else [row.replace(",", ".") for row in rows])
    return load(rows, converters=_parse_number, encoding=None)


def _parse_sample(rows: list[str], delimiter: str | None) -> tuple[Array, Array]:
    """Return the values of `rows`, with NaN for any other text, and which columns have such."""
    table = [_split_line(row.partition("#")[0] or row, delimiter) for row in rows]
    values = np.full((len(table), max(map(len, table))), np.nan)
    has_text = np.zeros(values.shape[1], bool)
    for row_index, tokens in enumerate(table):
        for column_index, token in enumerate(tokens):
            try:
                values[row_index, column_index] = _parse_number(token)
            except ValueError:
                has_text[column_index] = True
    return values, has_text


def _find_column_indices(
    path: Path, header_lines: list[str], rows: list[str], delimiter: str | None
) -> dict[str, int]:
    """Map field names to column indices: from the last header line with x, y, z, or by value."""
    sample, has_text = _parse_sample(rows, delimiter)
    for line in reversed(header_lines):
        if set("xyz") <= set(names := _parse_names(line, delimiter)):
            names = _align_names(names, sample, line, delimiter)
            break
    else:
        index_count = 0
        if read_declared_columns(path) is None:
            index_count = _count_index_columns(header_lines, rows, sample.shape[1], delimiter)
        names = [""] * index_count + list(name_columns(path, sample[:, index_count:]))
    indices = {name: names.index(name) for name in _KNOWN_FIELDS if name in names}
    return {
        name: index
        for name, index in indices.items()
        if name in set("xyz") or (index < len(has_text) and not has_text[index])
    }


def _parse_names(line: str, delimiter: str | None) -> list[str]:
    """Return a header line's column names in lowercase, without units. Requires meters."""
    line = line.lower().strip(" ").lstrip("#/%").strip(" ")
    names = []
    for token in _split_line(
        line, delimiter if delimiter and delimiter in line else _detect_delimiter(line)
    ):
        unit = _UNIT.search(token)
        name = token[: unit.start()].rstrip() if unit else token
        names.append(_AXIS.sub(lambda match: match[1] or "xyz"[int(match[2])], name))
        if names[-1] == "x" and unit and unit[1] not in ("m", "metres", "meters"):
            raise ValueError(f"its coordinates are in {unit[1]}; they must be in meters")
    return names


def _align_names(names: list[str], sample: Array, line: str, delimiter: str | None) -> list[str]:
    """Return `names` by column index, when the header `line` has fewer or more than a row."""
    unnamed_count = sample.shape[1] - len(names)
    first_axis_index = min(names.index(axis) for axis in "xyz")
    if unnamed_count > 0:
        # pandas and R write a row index that they do not name. Other tools omit the last names.
        index_count = 0
        while index_count < unnamed_count and (
            is_integral(sample[:, index_count]) or is_stamp(sample[:, index_count])
        ):
            index_count += 1
        is_ambiguous = is_integral(sample[:, : index_count + 2])
        if index_count and is_ambiguous and not (np.diff(sample[:, 0]) == 1).all():
            raise ValueError(
                f"its rows have {sample.shape[1]} columns, but its header names {len(names)}: "
                "name every column"
            )
        return [""] * index_count + names
    if unnamed_count < 0 and first_axis_index and (delimiter is None or line[0] in "#/%"):
        # The extra words are a prefix, as in `# fields x y z`, or parts of names with spaces.
        if first_axis_index < -unnamed_count or names[-1] not in _KNOWN_FIELDS:
            raise ValueError(
                f"its header has {len(names)} words for {sample.shape[1]} columns: "
                "quote any name that has a space"
            )
        return names[-unnamed_count:]
    return names


def _count_index_columns(
    header_lines: list[str], rows: list[str], column_count: int, delimiter: str | None
) -> int:
    """The leading columns that a header of generic names, such as `V1`, leaves unnamed.

    Raises ValueError if the columns may be something other than x, y and z.
    """
    if header_lines and header_lines[-1][0] not in "#/%":
        names = list(filter(None, _split_line(header_lines[-1], delimiter)))
        if len(names) >= 3 and all(map(_GENERIC_NAME.fullmatch, names)):
            return max(column_count - len(names), 0)
        if max(column_count - 1, 3) <= len(names) <= column_count:
            raise ValueError(
                f"its header names no x, y and z: {header_lines[-1][:80]!r}; {COLUMNS_HINT}"
            )
    if not header_lines and delimiter == "," and column_count > 4 and "." not in "".join(rows):
        raise ValueError("its commas may be decimal commas: add a header, or use semicolons")
    return 0
