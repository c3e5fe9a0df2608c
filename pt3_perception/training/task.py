"""What the loop needs from a network: a dataset that runs on the CPU, and a loss."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn

from pt3_perception.core.arrays import Array
from pt3_perception.core.errors import InputError
from pt3_perception.models.cards import Card

T = TypeVar("T")
Arrays = dict[str, Array]
Batch = dict[str, Tensor]
Loss = Callable[[nn.Module, Batch], dict[str, Tensor]]
"""Returns the scalar terms to sum. A term whose name starts with _ is only logged."""
_MAX_ATTEMPTS = 200


class Dataset(Protocol):
    """It is pickled for the worker processes, so it holds nothing that is on a GPU."""

    def draw_sample(self, rng: Generator) -> Arrays:
        """Draw and augment one sample, which depends only on `rng`."""
        ...


@dataclass(frozen=True)
class Task:
    card: Card
    dataset: Dataset
    loss: Loss
    epoch_size: float
    """Samples in one pass over the data."""
    is_batched: bool = False
    """Whether `loss` takes several samples as `collate_samples` joins them, or one as drawn."""


def collate_samples(samples: Sequence[Arrays]) -> Arrays:
    """Concatenate each array, and add `NAME_counts`: its number of rows in each sample."""
    batch = {name: np.concatenate([sample[name] for sample in samples]) for name in samples[0]}
    return batch | {f"{name}_counts": np.array([len(s[name]) for s in samples]) for name in batch}


def get_sample_index(batch: Batch, name: str) -> Tensor:
    """Return the sample that each row of `batch[name]` is from, with no host synchronization."""
    return torch.repeat_interleave(batch[f"{name}_counts"], output_size=len(batch[name]))


def retry_draw(draw: Callable[[], T | None], description: str) -> T:
    """Return the first result of `draw` that is not None."""
    for _ in range(_MAX_ATTEMPTS):
        if (result := draw()) is not None:
            return result
    raise InputError(f"{_MAX_ATTEMPTS} draws from the training data did not give {description}")


def make_zero_loss(model: nn.Module) -> dict[str, Tensor]:
    """For a sample with no target: every process of a run must still call `backward`."""
    return {"no_target": torch.stack([weight.sum() for weight in model.parameters()]).sum() * 0}
