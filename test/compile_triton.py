"""Compiles the kernels as the networks launch them, for the GPU targets that are given.

It needs no GPU, and prints a JSON line for each kernel variant and target.
"""

import inspect
import json
import re
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import triton
from gpu_networks import META, NETWORK_NAMES, create_meta_bucket
from triton.backends.compiler import GPUTarget

from pt3_perception.ops.gpu import gemm, launch, layer_norm

launches = {}


def record_launch(kernel, grid, *arguments, **options):
    """Keeps the last launch of each tiling, operand dtype and kind of neighbor table."""
    values = inspect.signature(kernel.fn).bind(*arguments).arguments
    tiling = [value for name, value in values.items() if name.startswith("BLOCK_")]
    absent = [values.get(name) is None for name in ("table", "order", "classes", "slab_masks")]
    is_product = kernel.__name__ in ("_gather_gemm", "_patch_attention", "_weight_gradient")
    key = kernel.__name__, *absent, str((tiling, options, arguments[0].dtype) if is_product else "")
    launches[key] = kernel, values, options


class TargetDriver:
    """Lets Triton bind, specialize and compile a launch as it would on a GPU of this capability."""

    def __init__(self, capability):
        self.capability = capability

    def get_current_device(self):
        return self.capability

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)


def count_tile_loads(ttgir):
    """Loads of 16-bit tiles in the first loop that were not turned into asynchronous copies."""
    loop = ttgir.partition("scf.for")[2].partition("scf.yield")[0]
    return len(re.findall(r"tt\.load .*tensor<\d+x\d+x!tt\.ptr<b?f16>", loop))


launch.launch_kernel = record_launch
with TemporaryDirectory() as directory:
    for name in NETWORK_NAMES:
        create_meta_bucket(name, Path(directory))
    create_meta_bucket("segmenter", Path(directory), low_precision=False)
x = torch.empty(999, 64, dtype=torch.bfloat16, device=META)
gemm.compute_weight_gradient(x, x, torch.empty(27, 999, dtype=torch.int32, device=META))
layer_norm.compute_layer_norm_gradients(x, x[0].float(), x, 1e-5)

for kernel, values, options in launches.values():
    for target in map(int, sys.argv[1:]):
        triton.runtime.driver.set_active(TargetDriver(target))
        compiled = kernel.warmup(*values.values(), grid=(1,), **options)
        ptx = compiled.asm["ptx"]
        summary = {
            "kernel": kernel.__name__,
            "target": target,
            "dtype": str(next(iter(values.values())).dtype),
            "constants": {name: value for name, value in values.items() if name.isupper()},
            "shared_bytes": compiled.metadata.shared,
            "synchronous_tile_loads": count_tile_loads(compiled.asm["ttgir"]),
            "has_loop": "scf.for" in compiled.asm["ttgir"],
            "tensor_cores": "mma" in ptx,
        }
        print(json.dumps(summary), flush=True)
