"""A `StateDict` as an NPZ archive of arrays and one JSON document. Nothing in it is pickled.

In the JSON, every container and array is `{type: content}`, and an array's content is its name in
the archive. Types are kept exactly, since a NumPy scalar and a float promote differently.
"""

from __future__ import annotations

import json
from array import array
from collections.abc import Mapping
from io import BytesIO
from typing import Any

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.core.state import StateDict

_DOCUMENT_KEY = "json"


def encode_state(state: StateDict) -> bytes:
    """Serialize `state`. Raises TypeError for a value that is not plain data."""
    arrays: dict[str, Any] = {}
    document = json.dumps(_encode_value(state, arrays)).encode()
    arrays[_DOCUMENT_KEY] = np.frombuffer(document, np.uint8)
    np.savez(file := BytesIO(), **arrays)
    return file.getvalue()


def decode_state(data: bytes) -> StateDict:
    """Raises BadZipFile, EOFError, KeyError, TypeError or ValueError if `data` is damaged."""
    with np.load(BytesIO(data), allow_pickle=False) as arrays:
        return dict(_decode_value(json.loads(arrays[_DOCUMENT_KEY].tobytes()), arrays))


def _encode_value(value: object, arrays: dict[str, Array]) -> object:
    if isinstance(value, np.ndarray | np.generic | array):
        name = str(len(arrays))
        arrays[name] = np.asarray(value)
        if arrays[name].dtype.hasobject:
            raise TypeError("state cannot hold an array of Python objects")
        return {"scalar" if isinstance(value, np.generic) else type(value).__name__: name}
    if isinstance(value, dict):
        return {"dict": [[_encode_value(part, arrays) for part in item] for item in value.items()]}
    if isinstance(value, list | tuple):
        items = [_encode_value(item, arrays) for item in value]
        return {"list" if isinstance(value, list) else "tuple": items}
    if value is None or isinstance(value, int | float | str):
        return value
    raise TypeError(f"state must be plain data, got {type(value).__name__}")


def _decode_value(value: Any, arrays: Mapping[str, Array]) -> Any:
    match value:
        case {"ndarray": name}:
            return arrays[name]
        case {"scalar": name}:
            return arrays[name][()]
        case {"array": name}:
            return array(arrays[name].dtype.char, arrays[name].tobytes())
        case {"dict": items}:
            return {_decode_value(k, arrays): _decode_value(v, arrays) for k, v in items}
        case {"list": items}:
            return [_decode_value(item, arrays) for item in items]
        case {"tuple": items}:
            return tuple(_decode_value(item, arrays) for item in items)
        case dict() | list():
            raise ValueError(f"state has a value of unknown type: {str(value)[:80]}")
    return value
