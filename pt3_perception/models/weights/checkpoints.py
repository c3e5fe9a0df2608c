"""Reading a `.pth` checkpoint without running its code, and loading it with strict key matching."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from pt3_perception.core.errors import InputError

StateDict = dict[str, Tensor]
RenameRules = Sequence[tuple[str, str | Callable[[re.Match[str]], str]]]
# The trainers also saved their schedulers and NumPy scalars. The real `getattr` runs any code.
_STUBBED_GLOBALS = (
    "builtins.getattr",
    "torch.optim.lr_scheduler.OneCycleLR",
    "numpy.core.multiarray.scalar",
    "numpy._core.multiarray.scalar",
    "numpy.dtype",
)


class _Stub:
    """Replaces each of `_STUBBED_GLOBALS` during unpickling, and does nothing."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


def read_state_dict(path: Path) -> StateDict:
    """The checkpoint's tensors as float32, without DistributedDataParallel's `module.` prefix."""
    try:
        with torch.serialization.safe_globals([(_Stub, name) for name in _STUBBED_GLOBALS]):
            saved = torch.load(path, map_location="cpu", weights_only=True)
        state = saved.get("state_dict", saved)
        return {name.removeprefix("module."): tensor.float() for name, tensor in state.items()}
    except Exception as error:  # a damaged pickle raises almost anything
        cause = re.search(r"GLOBAL (\S+)", str(error))
        reason = (
            f"it would run {cause[1]}"
            if cause
            else f"it is damaged, or holds no weights ({type(error).__name__})"
        )
        raise InputError(f"cannot read the checkpoint {path}: {reason}") from error


def load_renamed(
    model: nn.Module,
    state: StateDict,
    rename_rules: RenameRules,
    convert: Callable[[str, Tensor], Tensor],
) -> None:
    """Copy `state` into `model`. Every tensor must be used, and have the expected shape.

    `rename_rules` are regular expression substitutions, applied in order, from the model's keys to
    the checkpoint's. `convert` takes a checkpoint key and tensor to the model's layout.
    """
    checkpoint_keys = {}
    for key in model.state_dict():
        checkpoint_keys[key] = key
        for pattern, replacement in rename_rules:
            checkpoint_keys[key] = re.sub(pattern, replacement, checkpoint_keys[key])
    mismatched = sorted(
        key for key in state.keys() ^ checkpoint_keys.values() if "num_batches" not in key
    )
    if mismatched:
        raise InputError(
            f"{len(mismatched)} tensors are missing or unexpected, such as {mismatched[0]}"
        )
    for key, tensor in model.state_dict().items():
        if (checkpoint_key := checkpoint_keys[key]) in state:
            stored = state[checkpoint_key]
            converted = convert(checkpoint_key, stored)
            if converted.shape != tensor.shape:
                raise InputError(f"{checkpoint_key} has the shape {list(stored.shape)}")
            tensor.copy_(converted)
