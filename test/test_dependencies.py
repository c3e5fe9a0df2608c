"""What the package assumes of its dependencies: licenses, and Numba's internal interfaces.

`setup.py` bounds Numba's version. These tests and `test_backends.py` must pass to raise the bound.
"""

import json
import os
import re
import subprocess
import sys
from importlib import metadata

from llvmlite import binding
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

READ_FEATURES = """import json
from pt3_perception.ops.cpu import simd
print(json.dumps([simd.HAS_AVX2, simd.HAS_AVX512, simd.HAS_BFLOAT16]))"""
RUN_KERNEL = """import numba, numpy as np
from pt3_perception.ops.cpu import simd

def sum_lanes(values):
    return simd.total(simd.load(values, 1) * 2.0)

sum_lanes.__module__ = "pt3_test"  # only the package's own kernels are announced
import pt3_perception.ops.jit
print(numba.njit(sum_lanes)(np.arange(17, dtype=np.float32)))"""
QUANTIZE_ROWS = """import hashlib, numpy as np
from pt3_perception.ops.cpu.convolution import to_integers
rows = np.random.default_rng(0).normal(size=(3001, 16)).astype(np.float32)
print(hashlib.sha256(to_integers(rows)).hexdigest())"""


def run_python(code, **variables):
    environment = {k: v for k, v in os.environ.items() if not k.startswith("NUMBA_CPU")}
    command = [sys.executable, "-c", code]
    return subprocess.run(
        command, env=environment | variables, capture_output=True, text=True, check=True
    )


def test_simd_features_follow_numbas_target():
    host = binding.get_host_cpu_features()
    expected = [host.get(name, False) for name in ("avx2", "avx512bw", "avx512bf16")]
    assert json.loads(run_python(READ_FEATURES).stdout) == expected
    assert json.loads(run_python(READ_FEATURES, NUMBA_CPU_NAME="generic").stdout) == [False] * 3


def test_simd_intrinsics_compile_and_compilation_is_logged():
    process = run_python(RUN_KERNEL)
    assert float(process.stdout) == 2 * sum(range(1, 17))
    assert "compiling kernels" in process.stderr


def test_cached_kernel_rounds_as_the_newly_compiled_one(tmp_path):
    compiled, cached = (run_python(QUANTIZE_ROWS, NUMBA_CACHE_DIR=str(tmp_path)) for _ in range(2))
    assert "compiling kernels" in compiled.stderr and "compiling kernels" not in cached.stderr
    assert compiled.stdout == cached.stdout


def find_required_distributions(name, visited):
    for requirement in map(Requirement, metadata.requires(name) or ()):
        dependency = canonicalize_name(requirement.name)
        is_required = not requirement.marker or requirement.marker.evaluate({"extra": ""})
        if is_required and dependency not in visited:
            visited.add(dependency)
            find_required_distributions(dependency, visited)
    return visited


def is_gpl(name):
    fields = metadata.metadata(name)
    # Only the first line: a full license text lists bundled runtime libraries too.
    license_names = [
        fields.get("License-Expression", ""),
        *fields.get("License", "").split("\n")[:1],
    ]
    license_names += fields.get_all("Classifier", [])
    return any(re.search(r"\bA?GPL|GNU (Affero )?General", text) for text in license_names)


def test_no_required_dependency_is_gpl():
    required = find_required_distributions("pt3_perception", set())
    assert {"numba", "llvmlite"} <= required
    assert [name for name in required if is_gpl(name)] == []
    assert is_gpl("evo")  # a test oracle, which shows that the check can fail
