"""Selection of the torch device and of the backend that runs the sparse operations."""

from __future__ import annotations

from functools import cache

import torch
from torch import Tensor

from pt3_perception.core.errors import InputError
from pt3_perception.core.settings.networks import BackendName
from pt3_perception.ops.cpu.backend import CpuBackend
from pt3_perception.ops.fallbacks import report_fallback
from pt3_perception.ops.keys import pack_coords
from pt3_perception.ops.reference import CURVES, GROUP_COUNT, Backend
from pt3_perception.ops.sites import Kernel, Sites


def choose_device(name: str) -> torch.device:
    """Resolve `auto`, `cpu`, `cuda` or `cuda:N`. `auto` is a GPU where torch has one."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device_type, _, index = name.partition(":")
    if name != "cpu" and not (device_type == "cuda" and (index or "0").isdecimal()):
        raise InputError(f"unknown device {name!r}: use auto, cpu, cuda or cuda:N")
    if device_type == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"device {name} is unavailable: torch finds {torch.cuda.device_count()} GPU(s)"
        )
    return torch.device(name)


def choose_backend(
    name: BackendName, device: torch.device, *, low_precision: bool = False
) -> Backend:
    """Create the backend `name` for `device`. `auto` is the fastest one that works there.

    `low_precision` permits 16-bit operands in matrix products.
    """
    on_cpu = device.type == "cpu"
    if name == "auto":
        name = (
            "cpu"
            if on_cpu
            else "triton"
            if _is_triton_usable(device, low_precision=low_precision)
            else "torch"
        )
    if name == "torch":
        return Backend()
    if name == "cpu":
        if not on_cpu:
            raise InputError(f"backend cpu needs device cpu, got {device}")
        return CpuBackend(low_precision=low_precision)
    try:
        if name == "spconv":
            from pt3_perception.ops.spconv_backend import SpconvBackend

            return SpconvBackend()
        import triton

        from pt3_perception.ops.gpu.backend import TritonBackend
    except ImportError as error:
        raise InputError(f"backend {name} needs `pip install {name}` ({error})") from error
    if on_cpu and not triton.knobs.runtime.interpret:
        raise InputError("backend triton needs a GPU, or TRITON_INTERPRET=1")
    return TritonBackend(low_precision=low_precision)


@cache
def _is_triton_usable(device: torch.device, *, low_precision: bool) -> bool:
    try:
        check_backend(choose_backend("triton", device, low_precision=low_precision), device)
    except Exception as error:  # noqa: BLE001 (a compiler or a driver may raise anything)
        report_fallback(f"Triton failed on {device}, so the slower torch backend runs: {error}")
        return False
    return True


def check_backend(backend: Backend, device: torch.device) -> None:
    """Raise AssertionError unless `backend` equals the reference on a small random input."""
    for actual, expected in zip(
        _run_probe_operations(backend, device),
        _run_probe_operations(Backend(), device),
        strict=True,
    ):
        relative_tolerance = 1e-5 if backend.precision == "float32" else 1e-2
        tolerance = relative_tolerance * actual.is_floating_point() * float(expected.abs().max())
        torch.testing.assert_close(actual.to(expected.dtype), expected, atol=tolerance, rtol=0)


def _run_probe_operations(ops: Backend, device: torch.device) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    coords = torch.randint(10, (150, 3), generator=generator).to(device)
    sites, rows = Sites.from_keys(pack_coords(coords), (10, 10, 10), ops)
    x, weight, bias, embedding = (
        torch.randn(shape, generator=generator).to(device)
        for shape in ((len(sites), 32), (GROUP_COUNT, 32, 32), (32,), (125, 32))
    )
    values = torch.rand(len(coords), 16, generator=generator).to(device)
    boxes = (8 * values[:, :7] + 0.5).double()
    return [
        ops.pool_max(values, rows, len(sites)),
        *ops.compute_moments(values[:, :5], rows, len(sites)),
        *ops.merge_boxes(boxes, values[:, 7].double(), rows % 2),
        ops.layer_norm(x, bias, bias, x),
        ops.conv(x, weight, bias, sites.get_submanifold_map(Kernel.centered(3)), "gelu", x),
        ops.conv(
            x, weight, None, sites.get_strided_map(Kernel((3, 3, 3), (2, 2, 2), (1, 1, 1)))[1]
        ),
        ops.partition_conv(
            x, weight, embedding, bias, sites.get_submanifold_map(Kernel.centered(5)), "relu"
        ),
        ops.linear(x, weight[0], bias, "relu", x),
        ops.patch_attention(x.repeat(1, 3), torch.arange(len(x), device=device), 2, 64),
        *(ops.compute_curve_codes(sites.grid.coords, 4, curve) for curve in range(len(CURVES))),
    ]
