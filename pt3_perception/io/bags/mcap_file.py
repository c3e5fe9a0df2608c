"""Reader for MCAP files with ROS 1 or ROS 2 messages."""

from __future__ import annotations

import os
import struct
import zlib
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import BinaryIO

from mcap import records
from mcap.opcode import Opcode
from mcap.reader import SeekingReader
from mcap.stream_reader import StreamReader, breakup_chunk
from mcap.summary import Summary

from pt3_perception.io.bags.records import Channel, Record, Storage, recover_storage

# Opcode, length, start and end time, uncompressed size, CRC, and length of the compression's name.
_CHUNK_HEADER = struct.Struct("<BQQQQII")
_RECORD_PREFIX_BYTES = struct.calcsize("<BQ")
_CRC_OFFSET = struct.calcsize("<BQQQQ")


def open_mcap(path: Path) -> Storage:
    """Open through the summary section, or sequentially if it is missing or has no chunk index."""
    with path.open("rb") as file:
        reader = SeekingReader(file, record_size_limit=path.stat().st_size)
        try:
            summary = reader.get_summary()
        except Exception:  # noqa: BLE001 (without a footer, arbitrary bytes are parsed as one)
            summary = None
    statistics = summary.statistics if summary else None
    if not (summary and statistics and _is_indexed(summary, statistics)):
        storage = recover_storage(partial(_read_sequentially, path))
        is_short = statistics and storage.message_counts.total() < statistics.message_count
        return storage._replace(is_complete=storage.is_complete and not is_short)
    channels = {
        channel_id: _convert_channel(mcap_channel, summary.schemas)
        for channel_id, mcap_channel in summary.channels.items()
    }
    counts: Counter[Channel] = Counter()
    for channel_id, count in statistics.channel_message_counts.items():
        counts[channels[channel_id]] += count

    def read_indexed(topics: Collection[str]) -> Iterator[Record]:
        stored_topics = [
            mcap_channel.topic
            for channel_id, mcap_channel in summary.channels.items()
            if channels[channel_id].topic in topics
        ]
        with path.open("rb") as file:
            reader = SeekingReader(file, validate_crcs=True)
            for _, channel, message in reader.iter_messages(stored_topics) if stored_topics else ():
                yield Record(channels[channel.id], message.log_time, message.data)

    return Storage(counts, read_indexed)


def _is_indexed(summary: Summary, statistics: records.Statistics) -> bool:
    """Whether the summary has chunk indexes, and each message's channel and schema."""
    counts = statistics.channel_message_counts
    return (
        bool(summary.chunk_indexes)
        and sum(counts.values()) == statistics.message_count
        and counts.keys() <= summary.channels.keys()
        and {channel.schema_id for channel in summary.channels.values()} <= {0, *summary.schemas}
    )


def write_chunk_crcs(path: Path) -> None:
    """Fill in the CRC of each chunk of the uncompressed file `path`, which rosbags leaves at 0."""
    with path.open("r+b") as file:
        summary = SeekingReader(file).get_summary()
        for index in summary.chunk_indexes if summary else ():
            file.seek(index.chunk_start_offset + index.chunk_length - index.uncompressed_size)
            crc = zlib.crc32(file.read(index.uncompressed_size))
            file.seek(index.chunk_start_offset + _CRC_OFFSET)
            file.write(crc.to_bytes(4, "little"))


def _convert_channel(channel: records.Channel, schemas: Mapping[int, records.Schema]) -> Channel:
    schema = schemas.get(channel.schema_id)
    message_type = schema.name if schema else "unknown"
    definition = schema.data.decode(errors="replace") if schema else ""
    return Channel.from_names(
        channel.topic, message_type, definition, is_ros1=channel.message_encoding == "ros1"
    )


def _read_sequentially(path: Path) -> Iterator[Record]:
    schemas, channels = {}, {}
    with path.open("rb") as file:
        for record in _read_mcap_records(file, path.stat().st_size):
            if isinstance(record, records.Schema):
                schemas[record.id] = record
            elif isinstance(record, records.Channel):
                channels[record.id] = _convert_channel(record, schemas)
            elif isinstance(record, records.Message):
                yield Record(channels[record.channel_id], record.log_time, record.data)


def _read_mcap_records(file: BinaryIO, file_size: int) -> Iterator[records.McapRecord]:
    """Yield every complete record, then those in a truncated last chunk if it is uncompressed."""
    record_offset = 0
    try:
        for record in StreamReader(file, emit_chunks=True, record_size_limit=file_size).records:
            if isinstance(record, records.Chunk):
                yield from breakup_chunk(record, validate_crc=True)
            else:
                yield record
            record_offset = file.tell()
    except Exception:
        file.seek(record_offset)
        header = _CHUNK_HEADER.unpack(file.read(_CHUNK_HEADER.size))
        opcode, length, *_, compression_name_length = header
        is_truncated = record_offset + _RECORD_PREFIX_BYTES + length > file_size
        if opcode != Opcode.CHUNK or compression_name_length or not is_truncated:
            raise
        file.seek(8, os.SEEK_CUR)  # the length of the records
        yield from StreamReader(file, skip_magic=True, record_size_limit=file_size).records
