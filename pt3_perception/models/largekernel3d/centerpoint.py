"""Importer for the released nuScenes LargeKernel3D, inside FocalsConv's CenterPoint."""

from __future__ import annotations

import re
from functools import partial

from torch import Tensor, nn

from pt3_perception.models.inputs.nuscenes import SweepMeanVoxelizer
from pt3_perception.models.largekernel3d.network import LargeKernel3DConfig
from pt3_perception.models.weights.checkpoints import RenameRules, StateDict, load_renamed
from pt3_perception.models.weights.metadata import DetectorMetadata

IDENTIFYING_KEY = "backbone.conv_input.0.weight"
"""A state dict key that only this checkpoint has."""
METADATA = DetectorMetadata(
    config=LargeKernel3DConfig(),
    input=SweepMeanVoxelizer(),
    classes=(
        *("car", "truck", "construction_vehicle", "bus", "trailer"),
        *("barrier", "motorcycle", "bicycle", "pedestrian", "traffic_cone"),
    ),
    min_score=0.1,
    terms="its authors', and nuScenes' (non-commercial)",
)
_STAGE_NAMES = ("conv_input", "conv2", "conv3", "conv4", "extra_conv")


def _make_sequential_prefix(prefix: str, conv_index: int, match: re.Match[str]) -> str:
    """In the authors' `Sequential` modules, a convolution's norm has the next index."""
    return f"{prefix}.{conv_index + bool(match['norm'])}."


_OPTIONAL_NORM = r"\.(?P<norm>norm\.)?"
_RENAME_RULES: RenameRules = (
    (
        r"^stages\.(\d)\.opening" + _OPTIONAL_NORM,
        lambda m: _make_sequential_prefix(f"backbone.{_STAGE_NAMES[int(m[1])]}", 0, m),
    ),
    (r"^stages\.0\.blocks\.", "backbone.conv1."),
    (
        r"^stages\.(\d)\.blocks\.(\d)",
        lambda m: f"backbone.{_STAGE_NAMES[int(m[1])]}.{int(m[2]) + 3}",
    ),
    (r"\.conv(\d)\.norm\.", r".bn\1."),
    (r"\.large\.", ".block."),
    (r"\.dilated\.", ".conv3x3_1."),
    (
        r"^neck\.fine\.(\d)" + _OPTIONAL_NORM,
        lambda m: _make_sequential_prefix("neck.blocks.0", 3 * int(m[1]) + 1, m),
    ),
    (
        r"^neck\.coarse\.(\d)" + _OPTIONAL_NORM,
        lambda m: _make_sequential_prefix("neck.blocks.1", 3 * int(m[1]) + 1, m),
    ),
    (r"^neck\.fine_out" + _OPTIONAL_NORM, partial(_make_sequential_prefix, "neck.deblocks.0", 0)),
    (r"^neck\.coarse_out" + _OPTIONAL_NORM, partial(_make_sequential_prefix, "neck.deblocks.1", 0)),
    (r"^shared" + _OPTIONAL_NORM, partial(_make_sequential_prefix, "bbox_head.shared_conv", 0)),
    (r"\.hidden" + _OPTIONAL_NORM, partial(_make_sequential_prefix, "", 0)),
    (r"\.output\.", ".3."),
    (r"^tasks\.", "bbox_head.tasks."),
)


def load_checkpoint(model: nn.Module, state: StateDict) -> None:
    """Copy the authors' `state` into `model`, from the weight layout of any spconv version."""
    # Only a weight with in != out shows which of its last two axes is the input.
    rectangular_weight = state.get("backbone.conv2.0.weight")
    is_input_first = rectangular_weight is not None and rectangular_weight.shape == (
        5,
        5,
        5,
        16,
        32,
    )
    load_renamed(
        model, state, _RENAME_RULES, partial(_convert_layout, is_input_first=is_input_first)
    )


def _convert_layout(name: str, tensor: Tensor, *, is_input_first: bool) -> Tensor:
    """Convert a kernel to (taps, in, out), with z varying fastest among the taps."""
    if tensor.dim() == 5 and len(tensor) >= 16:  # out, z, y, x, in: no kernel is that wide
        return tensor.permute(3, 2, 1, 4, 0).flatten(0, 2)
    if tensor.dim() == 5:  # z, y, x, and then the channels in either order
        taps = tensor.transpose(0, 2).flatten(0, 2)
        return taps if is_input_first else taps.mT
    if tensor.dim() == 4:
        taps = tensor.permute(3, 2, 1, 0).flatten(0, 1)
        return taps.mT if name.startswith("neck.deblocks.1") else taps.squeeze(0)
    return tensor
