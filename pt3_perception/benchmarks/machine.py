"""The name of the hardware that a benchmark runs on."""

from __future__ import annotations

import platform
import re
from pathlib import Path

import torch
from llvmlite.binding import get_host_cpu_name


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    cpuinfo = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return f"{match[1] if match else platform.machine()} ({get_host_cpu_name()})"
