"""Metadata of RangeViT's weights, including the source of the image encoder."""

from __future__ import annotations

from typing import Literal

from torch import Tensor

from pt3_perception.models.rangevit.network import RangeViT, RangeViTConfig
from pt3_perception.models.rangevit.range_image import RangeProjection
from pt3_perception.models.vit import importer
from pt3_perception.models.weights.metadata import SegmenterMetadata


class RangeViTMetadata(SegmenterMetadata):
    architecture: Literal["rangevit"] = "rangevit"
    config: RangeViTConfig
    input: RangeProjection
    encoder: str | None = None
    """The hub name or directory of the image model that initialized the encoder."""
    encoder_digest: str = ""
    """SHA-256 of that model's weights file."""
    tuned: bool = False
    """Whether the encoder was fine-tuned. If not, and `encoder` is set, the file omits it."""

    def build_model(self) -> RangeViT:
        return RangeViT(self.config)

    @property
    def frozen_prefixes(self) -> tuple[str, ...]:
        return () if self.tuned else ("vit.",)

    @property
    def external_prefixes(self) -> tuple[str, ...]:
        return self.frozen_prefixes if self.encoder else ()

    def load_external_state(self, encoder_directory: str | None = None) -> dict[str, Tensor]:
        if self.tuned or not self.encoder:
            return {}
        vit = importer.load_vit(encoder_directory or self.encoder, self.encoder_digest)
        return vit.encoder.state_dict(prefix="vit.")
