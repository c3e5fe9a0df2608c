"""The metadata of the segmenters and detectors that are trained from random weights."""

from __future__ import annotations

from dataclasses import replace

from pt3_perception.core.classes import BOX_CLASSES, GROUND_CLASSES, MOVABLE_CLASSES, POINT_CLASSES
from pt3_perception.models.inputs.voxelizer import DETECTOR_VOXELIZER, SEGMENTER_VOXELIZER
from pt3_perception.models.largekernel3d import centerpoint
from pt3_perception.models.largekernel3d import network as largekernel3d
from pt3_perception.models.largekernel3d import unet as largekernel_unet
from pt3_perception.models.largekernel3d.network import DOWNSAMPLE_KERNEL, StageConfig
from pt3_perception.models.ptv3 import network as ptv3
from pt3_perception.models.ptv3 import pointcept
from pt3_perception.models.weights.metadata import (
    DetectorMetadata,
    PTv3Metadata,
    SegmenterMetadata,
    UNetMetadata,
)
from pt3_perception.training.recipe import Recipe

SEGMENTER_METADATA = PTv3Metadata(
    config=replace(ptv3.COMPACT, depths=(0, 1, 2, 2, 2), patch=256),
    input=SEGMENTER_VOXELIZER,
    classes=POINT_CLASSES,
    ground=GROUND_CLASSES,
    movable=MOVABLE_CLASSES,
)
_LARGE_PTV3 = replace(
    ptv3.COMPACT,
    widths=(64, 64, 96, 128, 192),
    depths=(1, 2, 2, 3, 2),
    decoder_widths=(64, 64, 96, 128),
    decoder_depths=(1, 1, 1, 1),
    attention_from=2,
    patch=256,
    mlp_ratio=3,
    drop_path=0.2,
)

_STEM, *_, _COLLAPSE = largekernel3d.COMPACT.stages
# On 0.6 m voxels a 7x7x7 kernel spans 4.2 m, and joins the scattered returns of a long vehicle.
_COMPACT_LARGEKERNEL = replace(
    largekernel3d.COMPACT,
    stages=(
        StageConfig(16, _STEM.opening, 1),
        StageConfig(32, DOWNSAMPLE_KERNEL, 1),
        StageConfig(48, DOWNSAMPLE_KERNEL, 1, 7, "partition"),
        _COLLAPSE,
    ),
    neck_depths=(2, 6),
)
_LARGE_LARGEKERNEL = replace(
    _COMPACT_LARGEKERNEL,
    stages=(
        StageConfig(32, _STEM.opening, 1),
        StageConfig(64, DOWNSAMPLE_KERNEL, 2),
        StageConfig(64, DOWNSAMPLE_KERNEL, 1, 7, "partition"),
        replace(_COLLAPSE, width=128),
    ),
    neck_widths=(128, 192),
    neck_depths=(4, 7),
    neck_output=96,
    head_width=96,
)


def create_segmenter_metadata(recipe: Recipe) -> SegmenterMetadata:
    if recipe.size == "paper":
        config = replace(pointcept.METADATA.config, classes=len(POINT_CLASSES))
        return SEGMENTER_METADATA.model_copy(
            update={"config": config, "input": pointcept.METADATA.input}
        )
    if recipe.size == "large":
        return SEGMENTER_METADATA.model_copy(update={"config": _LARGE_PTV3})
    if recipe.architecture != "largekernel3d":
        return SEGMENTER_METADATA
    unet = largekernel_unet.COMPACT
    common_fields = SEGMENTER_METADATA.model_dump(exclude={"architecture", "config"})
    return UNetMetadata(config=replace(unet, size=recipe.kernel or unet.size), **common_fields)


def create_detector_metadata(recipe: Recipe) -> DetectorMetadata:
    if recipe.size == "paper":
        return centerpoint.METADATA
    config = _LARGE_LARGEKERNEL if recipe.size == "large" else _COMPACT_LARGEKERNEL
    stages = tuple(
        replace(stage, size=recipe.kernel) if recipe.kernel and stage.kind == "partition" else stage
        for stage in config.stages
    )
    config = replace(config, stages=stages)
    return DetectorMetadata(config=config, input=DETECTOR_VOXELIZER, classes=BOX_CLASSES)
