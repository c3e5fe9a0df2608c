"""Interleaved timing of benchmark cases."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import torch

from pt3_perception.core.settings.networks import BackendName

ResultRow = dict[str, float]
OWN_CASE, SPCONV_CASE = "ours", "spconv"


class BenchmarkCase(NamedTuple):
    run: Callable[[Any], object]
    thread_count: int = 1


@dataclass(frozen=True)
class Benchmark:
    device: torch.device
    round_count: int
    """Timed passes over the inputs, after one for warm-up."""

    @property
    def backend_options(self) -> dict[str, tuple[BackendName, str]]:
        """The `backend` and `precision` settings of each case, including spconv if installed."""
        options: dict[str, tuple[BackendName, str]] = {
            OWN_CASE: ("auto", "auto"),
            "float32": ("auto", "float32"),
        }
        return options | {SPCONV_CASE: ("spconv", "float32")} if find_spec("spconv") else options

    def measure_milliseconds(
        self, cases: Mapping[str, BenchmarkCase], inputs: Sequence[Any]
    ) -> ResultRow:
        """Each case's median per input. Cases alternate, so that background load affects all."""
        seconds: dict[str, list[float]] = {name: [] for name in cases}
        original_thread_count = torch.get_num_threads()
        try:
            for _ in range(self.round_count + 1):
                for name, (run, thread_count) in cases.items():
                    torch.set_num_threads(thread_count)
                    seconds[name] += [self._time_call(run, argument) for argument in inputs]
        finally:
            torch.set_num_threads(original_thread_count)
        return {
            name: 1e3 * float(np.median(times[len(inputs) :])) for name, times in seconds.items()
        }

    def _time_call(self, run: Callable[[Any], object], argument: object) -> float:
        start = perf_counter()
        with torch.inference_mode():
            run(argument)
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        return perf_counter() - start


def make_timing_row(milliseconds: ResultRow, peers: Sequence[str] = (SPCONV_CASE,)) -> ResultRow:
    """The times with their unit, and the speed-up of `OWN_CASE` over each of the timed `peers`."""
    return {f"{name} (ms)": value for name, value in milliseconds.items()} | {
        f"speed-up on {peer}": milliseconds[peer] / milliseconds[OWN_CASE]
        for peer in peers
        if peer in milliseconds
    }
