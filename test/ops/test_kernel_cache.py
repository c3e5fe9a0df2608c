"""The kernel cache serves only kernels of the current source, and needs no writable directory."""

import errno
import pwd
import sys
from collections import namedtuple
from types import ModuleType

import numba
import numpy as np
import pytest

from pt3_perception.core.user_directories import find_cache_directory
from pt3_perception.ops import kernel_cache

SOURCES = {
    "pt3_perception.test_callee": """
from typing import NamedTuple
from pt3_perception.ops.jit import inlined

SCALE = 2

class Limits(NamedTuple):
    low: int
    high: int

@inlined
def scale_value(value):
    return value * SCALE
""",
    "pt3_perception.test_caller": """
from pt3_perception.ops.jit import kernel
from pt3_perception.test_callee import Limits, scale_value

@kernel
def compute_value(arguments):
    return scale_value(arguments[0].high) + 100
""",
}


@pytest.fixture
def run_kernel(tmp_path, monkeypatch):
    """A function that imports the edited sources anew, and returns the result and the hit count."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))

    def run(old="", new=""):
        for name, source in SOURCES.items():
            monkeypatch.setitem(sys.modules, name, module := ModuleType(name))
            exec(source.replace(old, new), vars(module))
        result = module.compute_value((module.Limits(low=0, high=7), np.zeros(1)))
        return result, module.compute_value.stats.cache_hits.total()

    return run


def test_edit_in_another_file_recompiles(run_kernel):
    assert [run_kernel(), run_kernel()] == [(114, 0), (114, 1)]
    assert run_kernel("value * SCALE", "value + SCALE") == (109, 0)
    assert run_kernel("SCALE = 2", "SCALE = 3") == (121, 0)
    assert run_kernel("SCALE = 2", "# a comment\nSCALE = 2") == (114, 1)


def test_field_order_of_a_nested_argument_is_in_the_key():
    descriptions = set()
    for fields in ("low high", "high low"):
        limits = namedtuple("Limits", fields)(1, 2)
        descriptions.add(kernel_cache._describe_nested_fields(numba.typeof(((limits,), 0.0))))
    assert descriptions == {"low high", "high low"}


def test_damaged_file_is_recompiled(run_kernel, tmp_path):
    run_kernel()
    (path,) = tmp_path.rglob("*.kernel")
    path.write_bytes(path.read_bytes()[:-2000] + bytes(2000))
    assert [run_kernel(), run_kernel()] == [(114, 0), (114, 1)]


def test_read_only_cache_is_read_and_reported(run_kernel, monkeypatch, caplog):
    def fail_to_write(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    run_kernel()
    monkeypatch.setattr(kernel_cache, "write_atomically", fail_to_write)  # root ignores modes
    assert run_kernel() == (114, 1)
    assert "every start compiles" not in caplog.text
    assert run_kernel("SCALE = 2", "SCALE = 3") == (121, 0)
    assert "every start compiles" in caplog.text


def test_user_without_home_has_only_the_packages_cache(monkeypatch):
    for name in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    assert find_cache_directory() is None
    assert [path.name for path in kernel_cache._list_cache_directories()] == ["__pycache__"]
