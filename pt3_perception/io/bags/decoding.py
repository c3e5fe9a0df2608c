"""Deserialization of a bag's messages, by the definitions that the bag stores."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import numpy as np
import zstandard
from rosbags.interfaces import Nodetype
from rosbags.typesys import Stores, get_types_from_idl, get_types_from_msg, get_typestore

from pt3_perception.core.errors import InputError
from pt3_perception.io.bags.records import Channel, Record
from pt3_perception.io.ros.message_types import get_ros1_type_store, get_type_store

if TYPE_CHECKING:
    from rosbags.typesys.store import Typestore

_MAX_MESSAGE_BYTES = 2**30
_BLOCK_BYTES = 2**22
_HEADER = "std_msgs/msg/Header"
_IDL_SEPARATOR = re.compile(r"^=+\nIDL: .*\n", re.MULTILINE)
_OLDER_FIELDS: dict[tuple[str, str], Callable[[Any], object]] = {
    ("vision_msgs/msg/ObjectHypothesisWithPose", "hypothesis"): lambda message: message,
    ("vision_msgs/msg/ObjectHypothesis", "class_id"): lambda message: str(message.id),
    ("vision_msgs/msg/Detection3D", "id"): lambda message: getattr(message, "tracking_id", ""),
}
"""By type and field: its value in a message of ROS 1 or Foxy, which lacks that field."""
_FOXY_DEFINITIONS = {
    "vision_msgs/msg/Detection3DArray": f"""std_msgs/Header header
Detection3D[] detections
{"=" * 80}
MSG: vision_msgs/Detection3D
std_msgs/Header header
ObjectHypothesisWithPose[] results
BoundingBox3D bbox
sensor_msgs/PointCloud2 source_cloud
bool is_tracking
string tracking_id
{"=" * 80}
MSG: vision_msgs/ObjectHypothesisWithPose
string id
float64 score
geometry_msgs/PoseWithCovariance pose
"""
}
"""Foxy's recorder stores no definitions."""


def decode_record(record: Record) -> Any:
    """Deserialize to a rosbags message. A standard type has its current fields, whatever the bag's.

    If the stored definition does not fit the data, the built-in one is tried.
    Raises InputError if the record is corrupt.
    """
    data, errors = decompress_record(record), []
    for decode in _get_decoders(record.channel):
        try:
            return decode(data)
        except Exception as error:  # noqa: BLE001 (the generated parsers raise almost anything)
            errors.append(f"{type(error).__name__}: {error}")
    raise InputError(f"a message on {record.channel.topic} is corrupt ({errors[0]})")


def decompress_record(record: Record) -> bytes:
    """The serialized message, without rosbag2's per-message compression. Raises InputError."""
    if record.channel.is_ros1 or record.data[:4] != zstandard.FRAME_HEADER:
        return record.data
    try:
        declared_size, content = zstandard.frame_content_size(record.data), bytearray()
        reader = zstandard.ZstdDecompressor().stream_reader(record.data)
        while max(declared_size, len(content)) <= _MAX_MESSAGE_BYTES:
            if not (block := reader.read(_BLOCK_BYTES)):
                return bytes(content)
            content += block
        reason = "its decompressed size is over 1 GiB"
    except zstandard.ZstdError as error:
        reason = str(error)
    raise InputError(f"a message on {record.channel.topic} is corrupt ({reason})")


@lru_cache(256)
def _get_decoders(channel: Channel) -> list[Callable[[bytes], Any]]:
    """By the stored definition, if it differs from the built-in one; by that one; by Foxy's."""
    builtin_store = get_ros1_type_store() if channel.is_ros1 else get_type_store()
    get_method = attrgetter("deserialize_ros1" if channel.is_ros1 else "deserialize_cdr")

    def decode_by(store: Typestore, data: bytes) -> Any:
        message = get_method(store)(data, channel.message_type)
        return message if store is builtin_store else _upgrade(message, channel.message_type)

    def build_stores(definition: str) -> list[Typestore]:
        with suppress(Exception):  # a damaged definition raises almost anything
            return [_build_store(channel.message_type, definition, builtin_store)]
        return []

    stores = [*(build_stores(channel.definition) if channel.definition else ()), builtin_store]
    if not channel.definition and channel.message_type in _FOXY_DEFINITIONS:
        stores += build_stores(_FOXY_DEFINITIONS[channel.message_type])
    return [partial(decode_by, store) for store in dict.fromkeys(stores)]


def _build_store(message_type: str, definition: str, builtin_store: Typestore) -> Typestore:
    """`builtin_store` itself if it agrees with `definition`, and also supplies omitted types."""
    types: dict[str, Any] = {}
    if _IDL_SEPARATOR.search(definition):
        for section in filter(str.strip, _IDL_SEPARATOR.split(definition)):
            types |= get_types_from_idl(section)
    else:
        types |= get_types_from_msg(definition, message_type)
    builtin_fields = {name: fields for name, (_, fields) in builtin_store.fielddefs.items()}
    fields_by_type = builtin_fields | {name: fields for name, (_, fields) in types.items()}
    # A converted bag may describe the other ROS version's header, which would shift the stamp.
    fields_by_type[_HEADER] = builtin_fields[_HEADER]
    names = set(_list_dependencies(message_type, fields_by_type))
    if all(fields_by_type[name] == builtin_fields.get(name) for name in names):
        return builtin_store
    store = get_typestore(Stores.EMPTY)
    # rosbags generates Python source from these. Constants, the only free text, are left out.
    store.register({name: ([], fields_by_type[name]) for name in names})
    return store


def _list_dependencies(message_type: str, fields_by_type: dict[str, Any]) -> Iterator[str]:
    """`message_type` and each type nested in it."""
    yield message_type
    for _, (node_type, detail) in fields_by_type[message_type]:
        is_array = node_type in (Nodetype.ARRAY, Nodetype.SEQUENCE)
        element_type, element_detail = detail[0] if is_array else (node_type, detail)
        if element_type == Nodetype.NAME:
            yield from _list_dependencies(element_detail, fields_by_type)


def _upgrade(message: Any, message_type: str) -> Any:
    """Copy `message` into the current layout by field name. A non-standard type is unchanged."""
    store, values = get_type_store(), {}
    if message_type not in store.types:
        return message
    for name, node in store.fielddefs[message_type][1]:
        is_older = not hasattr(message, name) and (message_type, name) in _OLDER_FIELDS
        get_value = _OLDER_FIELDS[message_type, name] if is_older else attrgetter(name)
        values[name] = _upgrade_field(get_value(message), node)
    return store.types[message_type](**values)


def _upgrade_field(value: Any, node: Any) -> Any:
    node_type, detail = node
    if node_type == Nodetype.NAME:
        return _upgrade(value, detail)
    if node_type == Nodetype.BASE:
        return str(value) if detail[0] == "string" else np.dtype(detail[0]).type(value).item()
    element, length = detail
    if node_type == Nodetype.ARRAY and len(value) != length:
        raise ValueError(f"an array has {len(value)} elements, expected {length}")
    if element[0] == Nodetype.BASE and element[1][0] != "string":
        return np.asarray(value, element[1][0])
    return [_upgrade_field(item, element) for item in value]
