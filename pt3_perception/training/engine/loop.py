"""The training loop. Stop it at any time; the same command resumes from the last checkpoint."""

from __future__ import annotations

import logging
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.parallel import DistributedDataParallel

from pt3_perception.core.errors import InputError
from pt3_perception.training.engine.batches import MicroBatch, iterate_steps
from pt3_perception.training.engine.checkpoints import RunDirectory, RunState
from pt3_perception.training.engine.distributed import DistributedContext
from pt3_perception.training.engine.optimizer import ScheduledOptimizer
from pt3_perception.training.recipe import Recipe
from pt3_perception.training.task import Batch, Loss, Task

_log = logging.getLogger(__name__)
_CHECKPOINT_INTERVAL = 200  # steps
_REPORT_INTERVAL = 20  # steps between reads of the losses, which synchronize the device


@dataclass(frozen=True)
class _Divergence:
    max_consecutive_skips: int = 25
    max_loss_ratio: float = 4.0
    loss_margin: float = 2.0
    """A run has diverged if its loss exceeds the last checkpoint's times the ratio, plus this."""
    max_weight: float = 6e4
    """Weights files store matrices as float16."""


_DIVERGENCE = _Divergence()


class _LossModule(nn.Module):
    """`DistributedDataParallel` must see the whole forward pass, whatever methods a loss calls."""

    def __init__(self, model: nn.Module, loss: Loss) -> None:
        super().__init__()
        self.model, self._loss = model, loss

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        return self._loss(self.model, batch)


class _Schedule:
    """The fraction of the run that is done: by its steps or by the clock, whichever is further."""

    def __init__(self, recipe: Recipe, state: RunState, start_time: float) -> None:
        self._max_steps, self._state = recipe.max_steps, state
        self._initial_progress = state.clock_progress = state.clock_progress * bool(recipe.minutes)
        remaining_seconds = 60 * (recipe.minutes or 0) * (1 - state.clock_progress)
        self._deadline = start_time + remaining_seconds if recipe.minutes else None
        self._first_step_time: float | None = None

    @property
    def progress(self) -> float:
        step_progress = self._state.step / self._max_steps if self._max_steps else 0.0
        return min(max(step_progress, self._state.clock_progress), 1.0)

    def finish_step(self, context: DistributedContext) -> None:
        """The clock's schedule starts after the first step, which compiles the kernels."""
        self._state.step += 1
        if self._deadline is not None:
            now = time.monotonic()
            self._first_step_time = self._first_step_time or now
            remaining = max(self._deadline - now, 0) / max(
                self._deadline - self._first_step_time, 1e-9
            )
            self._state.clock_progress = 1 - context.average(remaining) * (
                1 - self._initial_progress
            )


class _StepStatistics:
    """The losses and the timing since the last checkpoint. Losses stay on the device."""

    def __init__(self) -> None:
        self._losses: dict[str, list[Tensor]] = defaultdict(list)
        self.restart_timing()

    def restart_timing(self) -> None:
        self.wait_seconds, self._step_count, self._start_time = 0.0, 0, time.monotonic()

    def add_step(self, micro_batch_losses: list[dict[str, Tensor]]) -> None:
        self._step_count += 1
        for losses in micro_batch_losses:
            for name, loss in losses.items():
                self._losses[name.lstrip("_")].append(loss.detach().float())

    def read_losses(self) -> dict[str, float]:
        return {name: torch.stack(losses).nanmean().item() for name, losses in self._losses.items()}

    def read_timing(self) -> dict[str, float]:
        seconds = time.monotonic() - self._start_time
        return {
            "steps_per_second": round(self._step_count / seconds, 3),
            "data_wait_fraction": round(self.wait_seconds / seconds, 3),
        }


def train(
    task: Task,
    model: nn.Module,
    output_directory: Path,
    recipe: Recipe,
    context: DistributedContext,
    *,
    data_digest: str = "",
    start_time: float | None = None,
) -> Iterator[tuple[RunState, float]]:
    """Yield the state and the progress from 0 to 1 after each step, and save checkpoints.

    Args:
        data_digest: Identifies the training data. A checkpoint with another one is refused.
        start_time: The `time.monotonic` from which `recipe.minutes` counts; by default, now.

    Raises:
        InputError: the run diverged, or `output_directory` holds another. Its files are unchanged.
    """
    for name, weight in model.train().named_parameters():
        weight.requires_grad_(not name.startswith(task.metadata.frozen_prefixes))
    directory = RunDirectory(output_directory, task.metadata, recipe, data_digest)
    state, optimizer_state = directory.restore(model)
    schedule = _Schedule(recipe, state, start_time or time.monotonic())
    if schedule.progress >= 1:
        directory.report_finished(state)
        if context.rank == 0:  # it may have been killed between the checkpoint and the weights
            directory.save_weights(model)
        return
    optimizer = ScheduledOptimizer(model, recipe, state.step + 1, schedule.progress)
    if optimizer_state:
        optimizer.load_state(optimizer_state)
    module: nn.Module = _LossModule(model, task.loss)
    if context.world_size > 1:
        module = DistributedDataParallel(module, find_unused_parameters=True)

    first_step = state.step + 1
    steps = iterate_steps(task, recipe, context, first_step)
    statistics, skip_count, buffers = (
        _StepStatistics(),
        0,
        [buffer.clone() for buffer in model.buffers()],
    )
    while schedule.progress < 1:
        wait_start = time.monotonic()
        micro_batches = next(steps)
        statistics.wait_seconds += time.monotonic() - wait_start
        with _flush_denormals():
            losses = _accumulate_gradients(module, micro_batches, recipe, context)
            is_finite = optimizer.apply_gradients()
        schedule.finish_step(context)
        optimizer.schedule_step(state.step + 1, schedule.progress)
        statistics.add_step(losses if is_finite else [])
        skip_count = 0 if is_finite else skip_count + 1
        if not is_finite:
            state.skipped_steps += 1
            _log.warning("skipped step %d: its gradient is not finite", state.step)
            # The forward pass may have written NaN into a batch norm's statistics.
            for buffer, saved in zip(model.buffers(), buffers, strict=True):
                buffer.copy_(saved)
            if skip_count >= _DIVERGENCE.max_consecutive_skips:
                raise _make_divergence_error(
                    state, f"{skip_count} consecutive gradients are not finite"
                )
        is_checkpoint = state.step % _CHECKPOINT_INTERVAL == 0 or schedule.progress >= 1
        if is_checkpoint or state.step % _REPORT_INTERVAL == 1:
            state.losses = statistics.read_losses()
        if is_checkpoint:
            _check_for_divergence(model, state, context)
            if context.rank == 0:
                directory.save(model, state, optimizer.get_state())
                skipped = {"skipped_steps": state.skipped_steps}
                directory.append_log(
                    {"step": state.step} | state.losses | skipped | statistics.read_timing()
                )
            statistics, buffers = _StepStatistics(), [buffer.clone() for buffer in model.buffers()]
        if state.step == first_step:  # it starts the workers and compiles the kernels
            statistics.restart_timing()
        yield state, schedule.progress


def _accumulate_gradients(
    module: nn.Module, micro_batches: list[MicroBatch], recipe: Recipe, context: DistributedContext
) -> list[dict[str, Tensor]]:
    """Return each micro-batch's losses. Gradients are averaged over all processes' samples."""
    all_losses = []
    for index, micro_batch in enumerate(micro_batches, 1):
        torch.manual_seed(micro_batch.seed)
        with ExitStack() as stack:
            if isinstance(module, DistributedDataParallel) and index < len(micro_batches):
                stack.enter_context(module.no_sync())
            with _autocast(context.device) if recipe.mixed_precision else nullcontext():
                losses = module(micro_batch.move_to(context.device))
            total = torch.stack([loss for name, loss in losses.items() if name[0] != "_"]).sum()
            torch.autograd.backward(total * (micro_batch.fraction * context.world_size))
        all_losses.append(losses)
    return all_losses


def _check_for_divergence(model: nn.Module, state: RunState, context: DistributedContext) -> None:
    """Raise InputError rather than overwrite the saved weights with diverged ones."""
    tensors = [tensor for tensor in model.state_dict().values() if tensor.is_floating_point()]
    limits = (_DIVERGENCE.max_weight if tensor.dim() > 1 else torch.inf for tensor in tensors)
    are_valid = [
        (tensor.abs() < limit).all() for tensor, limit in zip(tensors, limits, strict=True)
    ]
    if context.average(float(torch.stack(are_valid).all())) < 1:
        raise _make_divergence_error(state, "a weight is not finite in float16")
    if not context.average(len(state.losses)):
        raise _make_divergence_error(state, "no gradient since the last checkpoint is finite")
    loss, saved_loss = context.average(sum(state.losses.values())), state.saved_loss
    if saved_loss and loss > _DIVERGENCE.max_loss_ratio * saved_loss + _DIVERGENCE.loss_margin:
        raise _make_divergence_error(state, f"the loss rose from {saved_loss:.3g} to {loss:.3g}")
    state.saved_loss = loss


def _make_divergence_error(state: RunState, reason: str) -> InputError:
    return InputError(
        f"training diverged by step {state.step}: {reason}. The last checkpoint and its weights "
        "are unchanged; resume with a lower --rate"
    )


@contextmanager
def _autocast(device: torch.device) -> Iterator[None]:
    """In bfloat16, fused attention is slow on a CPU, and cuDNN rebuilds its plan for each shape."""
    is_cpu = device.type == "cpu"
    torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(is_cpu)
    fused = [] if is_cpu else [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
    with torch.autocast(device.type, torch.bfloat16), sdpa_kernel([*fused, SDPBackend.MATH]):
        yield


@contextmanager
def _flush_denormals() -> Iterator[None]:
    """Tiny gradients otherwise slow a CPU several times."""
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)
