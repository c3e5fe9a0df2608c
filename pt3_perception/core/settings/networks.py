"""Settings of the segmenter, the detector and the tracker."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import Field, TypeAdapter, ValidatorFunctionWrapHandler, field_validator

from pt3_perception.core.settings.base import Settings
from pt3_perception.core.settings.inputs import SensorSettings
from pt3_perception.core.settings.terrain import TerrainSettings

BackendName = Literal["auto", "cpu", "triton", "spconv", "torch"]
_MIN_SCORE = 0.01
_Score = Annotated[float, Field(ge=_MIN_SCORE, le=1)]
_SCORE, _CLASS_SCORES = TypeAdapter[float](_Score), TypeAdapter(dict[str, _Score])


class ModelSettings(Settings):
    weights: str = "default"
    """`default`, `rangevit`, `ptv3-nuscenes`, a file from `pt3 train`, or an author's `.pth`."""
    device: str = "auto"
    """`cpu`, `cuda` or `cuda:N`. `auto` selects a GPU if torch finds one."""
    backend: BackendName = "auto"
    """The backend for sparse operations. `auto` is `triton` on a GPU and `cpu` elsewhere."""
    precision: Literal["auto", "float32"] = "auto"
    """`auto` multiplies in 16 bits on a GPU or an x86 CPU with AVX2; `float32` never does."""


class NetworkSettings(ModelSettings, SensorSettings):
    pass


class SegmenterSettings(NetworkSettings, TerrainSettings):
    wiring: Literal["v1.5.1", "v1.5.2"] | None = None
    """For a PTv3 `.pth`: `v1.5.2` if it was trained with Pointcept 1.5.2 or later, otherwise
    `v1.5.1`.
    """
    encoder: str | None = None
    """For RangeViT: the directory of its image encoder. If unset, downloaded from the model hub."""
    fuse_labels: bool = True
    """In `Pipeline` and the nodes, average each place's class probabilities over recent scans."""


class DetectorSettings(NetworkSettings):
    min_score: float | dict[str, float] | None = Field(None, ge=_MIN_SCORE, le=1)
    """Boxes with a lower score are dropped: a number, or one by class, as in `{car: 0.6}`. If
    unset, the weights' per-class thresholds.
    """
    second_stage: str = "off"
    """Classifier weights that rescore and relabel the boxes: `default`, a file, or `off`."""

    @field_validator("min_score", mode="wrap")
    @classmethod
    def _validate_min_score(cls, value: object, validate: ValidatorFunctionWrapHandler) -> object:
        """The field's bounds apply to each class's score."""
        if isinstance(value, dict):
            return _CLASS_SCORES.validate_python(value)
        return validate(None if value is None else _SCORE.validate_python(value))


class TrackerSettings(Settings):
    start_score: float = Field(0.9, ge=0, le=1)
    """Score that confirms a track immediately. A lower score needs detections in several scans."""
    max_unseen: float = Field(1.5, ge=0, le=60)
    """Time (s) for which a track keeps its id without a detection."""
