"""Metadata of a weights file: the architecture, its input preparation, classes and license.

The fields' names are the stored JSON keys. `architecture` selects the subclass, `config` builds the
network, and `input` converts points to the network's input.
"""

from __future__ import annotations

from importlib import import_module
from typing import Annotated, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter
from torch import Tensor, nn

from pt3_perception.models.flat.network import Flat, FlatConfig
from pt3_perception.models.inputs.nuscenes import FirstPointVoxelizer, SweepMeanVoxelizer
from pt3_perception.models.inputs.voxelizer import Voxelizer
from pt3_perception.models.largekernel3d.network import LargeKernel3D, LargeKernel3DConfig
from pt3_perception.models.largekernel3d.unet import LargeKernelUNet, UNetConfig
from pt3_perception.models.ptv3.network import PTv3, PTv3Config
from pt3_perception.models.rangevit.range_image import RangeProjection


class ModelMetadata(BaseModel):
    # Nested dataclasses inherit this. An ignored key would silently give its field the default.
    model_config = ConfigDict(extra="forbid")

    role: ClassVar[str]
    """The task that the weights serve, such as `segmenter`."""
    terms: str = "those of its training data"
    """The license terms of the weights."""
    heights: Literal["height_field", "surface"] = "height_field"
    """The ground estimate that the input's heights are measured from. Format 1 has no such key."""

    def build_model(self) -> nn.Module:
        """The network, with randomly initialized weights."""
        raise NotImplementedError

    @property
    def frozen_prefixes(self) -> tuple[str, ...]:
        """Key prefixes of the parameters that training does not update."""
        return ()

    @property
    def external_prefixes(self) -> tuple[str, ...]:
        """Key prefixes of the tensors that the file omits, and `load_external_state` supplies."""
        return ()

    def load_external_state(self, encoder_directory: str | None = None) -> dict[str, Tensor]:  # noqa: ARG002
        """The omitted tensors, from `encoder_directory` or else from the hub."""
        return {}


class SegmenterMetadata(ModelMetadata):
    role = "segmenter"
    input: Voxelizer | FirstPointVoxelizer | RangeProjection
    classes: tuple[str, ...]
    """Class names, in the order of the logits."""
    ground: tuple[str, ...]
    """Those of `classes` that are ground."""
    movable: tuple[str, ...]
    """Those of `classes` whose objects can move."""
    label_ids: dict[str, tuple[int, ...]] | None = None
    """For the user's own classes: their ids in the label files."""
    indoors: bool = False
    """Whether it was trained on scans that are unlike a street."""
    temperature: float = 1.0
    """Temperature scaling: logits are divided by this, so that confidence is calibrated."""


class PTv3Metadata(SegmenterMetadata):
    architecture: Literal["ptv3"] = "ptv3"
    config: PTv3Config

    def build_model(self) -> PTv3:
        return PTv3(self.config)


class UNetMetadata(SegmenterMetadata):
    architecture: Literal["largekernel3d-unet"] = "largekernel3d-unet"
    config: UNetConfig

    def build_model(self) -> LargeKernelUNet:
        return LargeKernelUNet(self.config)


class DetectorMetadata(ModelMetadata):
    role = "detector"
    architecture: Literal["largekernel3d"] = "largekernel3d"
    config: LargeKernel3DConfig
    input: Voxelizer | SweepMeanVoxelizer
    classes: tuple[str, ...]
    """Class names, in the order of the heatmaps."""
    min_score: float = 0.5
    """The default score threshold."""
    class_scores: dict[str, float] = {}
    """Per-class score thresholds, which override `min_score`."""

    def build_model(self) -> LargeKernel3D:
        return LargeKernel3D(self.config)


class RegistrarMetadata(ModelMetadata):
    role = "registrar"
    architecture: Literal["flat"] = "flat"
    config: FlatConfig

    def build_model(self) -> Flat:
        return Flat(self.config)


_DEFAULT_ARCHITECTURES: TypeAdapter[ModelMetadata] = TypeAdapter(
    Annotated[
        PTv3Metadata | UNetMetadata | DetectorMetadata | RegistrarMetadata,
        Field(discriminator="architecture"),
    ]
)
_OPTIONAL_ARCHITECTURES = {
    "rangevit": ("rangevit", "RangeViTMetadata"),
    "pct": ("pct", "ClassifierMetadata"),
    "pct-parts": ("pct", "PartsMetadata"),
    "pct-normals": ("pct", "NormalsMetadata"),
    "octree": ("octree_transformer", "ShapesMetadata"),
}


class _ArchitectureTag(BaseModel):
    architecture: str


def parse_metadata(text: str) -> ModelMetadata:
    """Parse the JSON `text`. An optional architecture is imported only when `text` names it."""
    if (
        architecture := _ArchitectureTag.model_validate_json(text).architecture
    ) not in _OPTIONAL_ARCHITECTURES:
        return _DEFAULT_ARCHITECTURES.validate_json(text)
    package, class_name = _OPTIONAL_ARCHITECTURES[architecture]
    metadata_class: type[ModelMetadata] = getattr(
        import_module(f"pt3_perception.models.{package}.metadata"), class_name
    )
    return metadata_class.model_validate_json(text)
