"""Random voxel grids for the tests of operations and networks."""

import numpy as np
import torch

from pt3_perception.ops.keys import pack_coords
from pt3_perception.ops.sites import Sites

CPU = torch.device("cpu")
SHAPE = (12, 9, 8)


def make_random_sites(ops, device=CPU, count=120, shape=SHAPE, seed=0):
    """The unique sites among `count` uniformly random voxels of a grid of `shape`."""
    coords = np.random.default_rng(seed).integers(shape, size=(count, 3))
    return Sites.from_keys(pack_coords(torch.from_numpy(coords).to(device)), shape, ops)[0]
