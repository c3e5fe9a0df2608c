"""Reader for ROS 1 bags."""

from __future__ import annotations

import bz2
import struct
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import BinaryIO

import lz4.frame
from rosbags.rosbag1 import Reader

from pt3_perception.io.bags.records import Channel, Record, Storage, recover_storage

_MAGIC = b"#ROSBAG V2.0\n"
_OP_MESSAGE, _OP_CHUNK, _OP_CONNECTION = b"\x02", b"\x05", b"\x07"
_DECOMPRESSORS: dict[bytes, Callable[[bytes], bytes]] = {
    b"bz2": bz2.decompress,
    b"lz4": lz4.frame.decompress,
}


def open_ros1(path: Path) -> Storage:
    """Open through the index, or sequentially if rosbags cannot read the index."""
    counts: Counter[Channel] = Counter()
    try:
        with Reader(path) as reader:
            channels = {
                c.id: Channel.from_names(c.topic, c.msgtype, c.msgdef.data, is_ros1=True)
                for c in reader.connections
            }
            for connection in reader.connections:
                counts[channels[connection.id]] += connection.msgcount
    except Exception:  # noqa: BLE001 (a damaged index raises more than ReaderError)
        return recover_storage(partial(_read_sequentially, path))._replace(is_complete=False)

    def read_indexed(topics: Collection[str]) -> Iterator[Record]:
        with Reader(path) as reader:
            selected = [c for c in reader.connections if channels[c.id].topic in topics]
            for connection, time_ns, data in reader.messages(selected) if selected else ():
                yield Record(channels[connection.id], time_ns, data)

    return Storage(counts, read_indexed)


def _read_sequentially(path: Path) -> Iterator[Record]:
    """Parse without rosbags, whose public reader requires the index that a truncated bag lacks."""
    with path.open("rb") as file:
        if file.read(len(_MAGIC)) == _MAGIC:
            yield from _read_records(file, path.stat().st_size, {})


def _read_records(file: BinaryIO, end: int, channels: dict[bytes, Channel]) -> Iterator[Record]:
    """Yield the messages before the offset `end`, and add each connection to `channels`."""
    while file.tell() < end:
        header = _parse_fields(_read_block(file, end))
        if header["op"] == _OP_CHUNK and header["compression"] == b"none":
            file.read(4)  # its records follow; an unfinished chunk has no length yet
            continue
        data = _read_block(file, end)
        if header["op"] == _OP_CONNECTION:
            fields = _parse_fields(data)
            definition = fields.get("message_definition", b"").decode(errors="replace")
            channels[header["conn"]] = Channel.from_names(
                header["topic"].decode(), fields["type"].decode(), definition, is_ros1=True
            )
        elif header["op"] == _OP_CHUNK:
            data = _DECOMPRESSORS[header["compression"]](data)
            yield from _read_records(BytesIO(data), len(data), channels)
        elif header["op"] == _OP_MESSAGE:
            seconds, nanoseconds = struct.unpack("<II", header["time"])
            yield Record(channels[header["conn"]], seconds * 10**9 + nanoseconds, data)


def _read_block(file: BinaryIO, end: int) -> bytes:
    """Read bytes that are prefixed by their uint32 length, and must stop by the offset `end`."""
    (length,) = struct.unpack("<I", file.read(4))
    if file.tell() + length > end:
        raise EOFError(f"a block of {length} bytes at offset {file.tell()} passes end={end}")
    return file.read(length)


def _parse_fields(header: bytes) -> dict[str, bytes]:
    """Parse a record or connection header, which is a sequence of `name=value` blocks."""
    file, fields = BytesIO(header), {}
    while file.tell() < len(header):
        name, _, value = _read_block(file, len(header)).partition(b"=")
        fields[name.decode()] = value
    return fields
