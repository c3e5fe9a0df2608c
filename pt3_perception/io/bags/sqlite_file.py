"""Reader for rosbag2's SQLite files."""

from __future__ import annotations

import sqlite3
import struct
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import closing, suppress
from itertools import count
from pathlib import Path

from pt3_perception.io.bags.records import Channel, Record, Storage, recover_storage


def _has_write_ahead_log(path: Path) -> bool:
    return Path(f"{path}-wal").exists()


def _connect(path: Path) -> sqlite3.Connection:
    # A killed recorder leaves its last messages in the WAL, which `immutable` does not read.
    mode = "mode=ro" if _has_write_ahead_log(path) else "immutable=1"
    database = sqlite3.connect(f"{path.resolve().as_uri()}?{mode}", uri=True)
    database.execute("PRAGMA writable_schema = ON")  # otherwise a truncated file does not open
    return database


def _read_definitions(database: sqlite3.Connection) -> dict[str, str]:
    """By message type. Recorders before Iron store none."""
    query = "SELECT topic_type, CAST(encoded_message_definition AS TEXT) FROM message_definitions"
    try:
        return {message_type: text or "" for message_type, text in database.execute(query)}
    except sqlite3.DatabaseError:
        return {}


def _make_record(channel: Channel, time_ns: object, data: object) -> Record:
    """SQLite does not enforce column types, so a damaged row can hold any."""
    if not (isinstance(time_ns, int) and isinstance(data, bytes)):
        raise sqlite3.DataError(f"a row of {channel.topic} is damaged")
    return Record(channel, time_ns, data)


def open_sqlite(path: Path) -> Storage:
    """Open a `.db3` file. A truncated or corrupt one is read row by row, up to the first error."""
    with closing(_connect(path)) as database:
        definitions = _read_definitions(database)
        channels = {
            topic_id: Channel.from_names(
                name, message_type, definitions.get(message_type, ""), is_ros1=False
            )
            for topic_id, name, message_type in database.execute(
                "SELECT id, name, type FROM topics"
            )
        }
        counts: Counter[Channel] | None = None
        with suppress(sqlite3.DatabaseError, KeyError):
            rows = database.execute("SELECT topic_id FROM messages")
            counts = Counter(channels[topic_id] for (topic_id,) in rows)

    def read_by_id() -> Iterator[Record]:
        query = "SELECT topic_id, timestamp, data FROM messages WHERE id = ?"
        with closing(_connect(path)) as database:
            for row_id in count(1):
                topic_id, time_ns, data = database.execute(query, (row_id,)).fetchone()
                yield _make_record(channels[topic_id], time_ns, data)

    def read_by_timestamp(topics: Collection[str]) -> Iterator[Record]:
        topic_ids = [topic_id for topic_id, channel in channels.items() if channel.topic in topics]
        placeholders = ", ".join("?" * len(topic_ids))
        query = f"SELECT topic_id, timestamp, data FROM messages WHERE topic_id IN ({placeholders})"
        with closing(_connect(path)) as database:
            for topic_id, time_ns, data in database.execute(
                f"{query} ORDER BY timestamp", topic_ids
            ):
                yield _make_record(channels[topic_id], time_ns, data)

    with path.open("rb") as file:
        page_size, page_count = struct.unpack(">16xH10xI", file.read(32))
    declared_size = page_count * (2**16 if page_size == 1 else page_size)
    is_truncated = declared_size > path.stat().st_size and not _has_write_ahead_log(path)
    return (
        recover_storage(read_by_id)
        if counts is None or is_truncated
        else Storage(counts, read_by_timestamp)
    )
