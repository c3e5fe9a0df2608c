"""The disk cache of compiled Numba kernels, keyed by all the code that goes into each one.

Numba's own cache checks only a kernel's file, so it serves stale code after a change to a callee or
a constant in another file. It also needs a writable directory, even to read.

The key includes the CPU's name and features: another model of CPU compiles its own kernels.
"""

from __future__ import annotations

import logging
import pickle
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, cached_property
from hashlib import sha256
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import numba
import numpy as np
from numba.core import caching, compiler, config, serialize
from numba.core.dispatcher import Dispatcher

from pt3_perception.core.atomic_files import write_atomically
from pt3_perception.core.user_directories import find_cache_directory

_PACKAGE = __name__.partition(".")[0]
_CHECKSUM_SIZE = sha256().digest_size


class KernelCache(caching.NullCache):  # type: ignore[misc]
    """One checksummed file for each signature. A damaged or missing file costs a compilation."""

    def __init__(self, dispatcher: Any) -> None:
        self._dispatcher = dispatcher

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        target_context.refresh()
        for path in self._get_paths(signature, target_context.codegen()):
            with suppress(OSError, ImportError, AttributeError):  # an argument's class has moved
                content = path.read_bytes()
                checksum, payload = content[:_CHECKSUM_SIZE], content[_CHECKSUM_SIZE:]
                if sha256(payload).digest() == checksum:
                    fields = pickle.loads(payload)
                    return compiler.CompileResult._rebuild(target_context, *fields)  # noqa: SLF001
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        if result.library.has_dynamic_globals:  # it holds addresses of this process
            return
        payload = serialize.dumps(result._reduce())  # noqa: SLF001
        paths = self._get_paths(signature, result.codegen)
        for path in paths:
            with suppress(OSError):
                path.parent.mkdir(parents=True, exist_ok=True)
                with write_atomically(path, durable=False) as file:
                    file.write(sha256(payload).digest() + payload)
                return
        _warn_unwritable(" or ".join(str(path.parent) for path in paths))

    @cached_property
    def _code_description(self) -> str:
        """Computed at the first call, when all callees exist, and before Numba consumes options."""
        return repr(list(_describe(self._dispatcher, frozenset(), set())))

    def _get_paths(self, signature: Any, codegen: Any) -> list[Path]:
        """The file in each cache directory, in order of preference."""
        environment = numba.__version__, np.__version__, sys.version_info[:2], config.BOUNDSCHECK
        field_names = [getattr(argument, "fields", None) for argument in signature]
        key = environment, codegen.magic_tuple(), signature, field_names
        nested_names = "".join(map(_describe_nested_fields, signature))
        description = repr(key) + nested_names + self._code_description
        name = f"{self._dispatcher.__name__}-{sha256(description.encode()).hexdigest()[:32]}.kernel"
        return [directory / name for directory in _list_cache_directories()]


def _list_cache_directories() -> list[Path]:
    if config.CACHE_DIR:
        return [Path(config.CACHE_DIR, _PACKAGE)]
    package_directory, user_directory = (
        Path(__file__).parent / "__pycache__",
        find_cache_directory(),
    )
    return [package_directory, *([user_directory / "kernels"] if user_directory else [])]


@cache
def _warn_unwritable(directories: str) -> None:
    logging.getLogger(__name__).warning(
        "cannot write to %s, so every start compiles the kernels: set NUMBA_CACHE_DIR to a "
        "writable directory",
        directories,
    )


def _describe_nested_fields(argument_type: Any) -> str:
    """The field names of the named tuples inside a tuple argument, which its type's name omits."""
    return "".join(
        " ".join(getattr(item, "fields", ())) + _describe_nested_fields(item)
        for item in getattr(argument_type, "types", ())
    )


def _describe(value: Any, names: frozenset[str], visited: set[object]) -> Iterator[object]:
    """Yield all that decides how `value` compiles in code that uses the identifiers `names`."""
    if isinstance(value, Dispatcher):
        yield value.py_func.__module__, value.py_func.__qualname__
        if value not in visited:
            visited.add(value)
            yield from _describe_function(value, visited)
    elif isinstance(value, ModuleType):
        yield value.__name__
        if value.__name__.startswith(_PACKAGE) and (value, names) not in visited:
            visited.add((value, names))
            attributes = {name: vars(value)[name] for name in names & vars(value).keys()}
            yield from _describe(attributes, names, visited)
    elif isinstance(value, CodeType):
        yield value.co_code, value.co_names
        yield from _describe(value.co_consts, names, visited)
    elif isinstance(value, dict):
        yield from _describe(sorted(value.items()), names, visited)
    elif isinstance(value, tuple | list | set | frozenset):
        yield len(value), getattr(value, "_fields", None)
        for item in value if isinstance(value, tuple | list) else sorted(value, key=repr):
            yield from _describe(item, names, visited)
    elif isinstance(value, np.ndarray):
        yield value.dtype, value.shape, value.tobytes()
    elif callable(value):  # an intrinsic, a class or a library's function
        module = getattr(value, "__module__", None) or ""
        yield module, getattr(value, "__name__", None), getattr(value, "_fields", None)
        if module.startswith(_PACKAGE) and not isinstance(value, type):
            yield _hash_sources(module)
            # Intrinsics from one factory differ only in the arguments that they captured.
            cells = getattr(getattr(value, "_defn", value), "__closure__", None) or ()
            yield [
                cell.cell_contents for cell in cells if isinstance(cell.cell_contents, int | str)
            ]
    else:
        yield value


def _describe_function(dispatcher: Any, visited: set[object]) -> Iterator[object]:
    function = dispatcher.py_func
    names = frozenset(_get_names(function.__code__))
    used_globals = {
        name: function.__globals__[name] for name in names & function.__globals__.keys()
    }
    captured = [cell.cell_contents for cell in function.__closure__ or ()]
    options = dispatcher.targetoptions
    parts = options, function.__code__, function.__defaults__, used_globals, captured
    return _describe(parts, names, visited)


def _get_names(code: CodeType) -> Iterator[str]:
    """The global and attribute names in `code` and in the functions nested in it."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _get_names(constant)


@cache
def _hash_sources(module: str) -> str:
    """Hash the source of `module`, and of this package's modules whose functions it imports."""
    imported = {
        str(getattr(value, "__module__", "")) for value in vars(sys.modules[module]).values()
    }
    names = sorted(name for name in imported | {module} if name.startswith(_PACKAGE))
    sources = (Path(str(sys.modules[name].__file__)).read_bytes() for name in names)
    return sha256(b"".join(sources)).hexdigest()
