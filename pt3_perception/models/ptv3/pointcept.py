"""Importer for Pointcept's nuScenes PTv3, `semseg-pt-v3m1-0-base`."""

from __future__ import annotations

from torch import Tensor, nn

from pt3_perception.models.inputs.nuscenes import FirstPointVoxelizer
from pt3_perception.models.ptv3.network import PTv3Config
from pt3_perception.models.weights.checkpoints import RenameRules, StateDict, load_renamed
from pt3_perception.models.weights.metadata import PTv3Metadata

IDENTIFYING_KEY = "backbone.embedding.stem.conv.weight"
"""A state dict key that only this checkpoint has."""
_GROUND_CLASSES = ("driveable_surface", "other_flat", "sidewalk", "terrain")
_STATIC_CLASSES = ("barrier", "traffic_cone")
_OBJECT_CLASSES = (
    *("barrier", "bicycle", "bus", "car", "construction_vehicle"),
    *("motorcycle", "pedestrian", "traffic_cone", "trailer", "truck"),
)
METADATA = PTv3Metadata(
    config=PTv3Config(),
    input=FirstPointVoxelizer(),
    classes=(*_OBJECT_CLASSES, *_GROUND_CLASSES, "manmade", "vegetation"),
    ground=_GROUND_CLASSES,
    movable=tuple(name for name in _OBJECT_CLASSES if name not in _STATIC_CLASSES),
    terms="its authors', and nuScenes' (non-commercial)",
)
_RENAME_RULES: RenameRules = (
    (r"^head\.", "seg_head."),
    (r"^stem\.weight", "stem.conv.weight"),
    (r"^stem\.", "backbone.embedding.stem."),
    (r"^down\.(\d)\.", lambda match: f"backbone.enc.enc{int(match[1]) + 1}.down."),
    (r"down\.norm\.", "down.norm.0."),
    (r"^up\.(\d)\.skip\.", r"up.\1.proj_skip."),
    (r"^up\.(\d)\.(\w+)\.norm\.", r"backbone.dec.dec\1.up.\2.1."),
    (r"^up\.(\d)\.(\w+)\.", r"backbone.dec.dec\1.up.\2.0."),
    (
        r"\.cpe\.(\d)\.(conv|linear|norm)\.",
        lambda m: f".block{m[1]}.cpe.{['conv', 'linear', 'norm'].index(m[2])}.",
    ),
    (r"\.transformer\.(\d)\.(norm\d)\.", r".block\1.\2.0."),
    (r"\.transformer\.(\d)\.(qkv|proj)\.", r".block\1.attn.\2."),
    (r"\.transformer\.(\d)\.(fc\d)\.", r".block\1.mlp.0.\2."),
    (r"^(enc|dec)oder\.(\d)\.", r"backbone.\1.\1\2."),
)


def load_checkpoint(model: nn.Module, state: StateDict) -> None:
    """Copy Pointcept's `state` into `model`."""
    load_renamed(model, state, _RENAME_RULES, _convert_layout)


def _convert_layout(_: str, tensor: Tensor) -> Tensor:
    """From Pointcept's (out, x, y, z, in) and (out, in) to (taps, in, out) and (in, out)."""
    if tensor.dim() == 5:
        return tensor.permute(1, 2, 3, 4, 0).flatten(0, 2)
    return tensor.T if tensor.dim() == 2 else tensor
