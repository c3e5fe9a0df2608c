"""Seeded random weights, saved in the checkpoint format of the authors' trainers."""

import itertools
import json
import runpy

import numpy as np
import torch


def make_seeded_state(shared, name, tie=True):
    """The state dict of the network `name`. `tie` makes taps equal within each partition group."""
    keys_path = shared / f"models/{name}.keys.json"
    arrays = runpy.run_path(str(shared / "models/seeded_weights.py"))["seeded_weights"](keys_path)
    for key, description in json.loads(keys_path.read_text()).items():
        if tie and "tie" in description:
            for block in itertools.product((slice(0, 3), slice(3, 4), slice(4, 7)), repeat=3):
                arrays[key][block] = arrays[key][block].mean(axis=(0, 1, 2))
    return {key: torch.from_numpy(array) for key, array in arrays.items()}


class AnnealingMethod:
    """Pickles as a bound method of a scheduler does: through `getattr`."""

    def __reduce__(self):
        return getattr, (torch.optim.lr_scheduler.OneCycleLR, "_annealing_cos")


def save_checkpoint(path, state):
    torch.save(
        {
            "epoch": 50,
            "state_dict": {f"module.{key}": tensor for key, tensor in state.items()},
            "scheduler": {"anneal_func": AnnealingMethod()},
            "optimizer": {"param_groups": [{"lr": np.float64(1e-4)}]},
            "best_metric_value": np.float64(0.8),
        },
        path,
    )
    return path
