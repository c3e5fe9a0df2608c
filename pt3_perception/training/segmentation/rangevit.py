"""Training RangeViT. A sample is a few windows of one range image, each from another scan."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from pt3_perception.core.classes import POINT_CLASSES
from pt3_perception.models.rangevit import network as rangevit
from pt3_perception.models.rangevit.metadata import RangeViTMetadata
from pt3_perception.models.rangevit.range_image import RangeProjection
from pt3_perception.models.vit import importer
from pt3_perception.models.weights import hub
from pt3_perception.ops.reference import Backend
from pt3_perception.training.networks import SEGMENTER_METADATA
from pt3_perception.training.recipe import Recipe
from pt3_perception.training.segmentation import loss as segmentation_loss
from pt3_perception.training.segmentation.dataset import SegmentationDataset
from pt3_perception.training.task import Arrays, Batch, make_zero_loss

_COMPACT_INPUT = RangeProjection(shape=(64, 1024), up=7.0, cell=0.15, local_shape=True)
_WINDOW_COUNT = 3
_MAX_LABELED_ROWS = 6000


def create_rangevit_metadata(recipe: Recipe) -> tuple[RangeViTMetadata, dict[str, Tensor]]:
    """Return a new RangeViT's metadata, and the initial state of its encoder."""
    is_paper = recipe.size == "paper"
    config = rangevit.RangeViTConfig(classes=len(POINT_CLASSES)) if is_paper else rangevit.COMPACT
    metadata = RangeViTMetadata(
        config=config,
        input=RangeProjection() if is_paper else _COMPACT_INPUT,
        tuned=is_paper,
        **SEGMENTER_METADATA.model_dump(include={"classes", "ground", "movable"}),
    )
    if (name := recipe.encoder or hub.DINOV2) == "random":
        return metadata, {}
    encoder = importer.load_vit(name).encoder
    metadata.config = replace(
        config, encoder=replace(encoder.config, drop_path=config.encoder.drop_path)
    )
    metadata.encoder, metadata.encoder_digest = name, importer.compute_encoder_digest(name)
    return metadata, encoder.state_dict(prefix="vit.")


@dataclass(frozen=True)
class RangeDataset:
    """A sample is that of `sectors`, shuffled, and each window's first column in `starts`."""

    metadata: RangeViTMetadata
    sectors: SegmentationDataset

    def draw_sample(self, rng: np.random.Generator) -> Arrays:
        columns, window = self.metadata.input.shape[1], self.metadata.config.window
        starts = (
            rng.integers(columns) + np.arange(_WINDOW_COUNT) * columns // _WINDOW_COUNT
        ) % columns
        bearings = np.pi * (1 - (2 * starts + window) / columns)
        sample = self.sectors.draw_sectors(bearings, np.pi * window / columns, rng)
        order = rng.permutation(len(sample["points"]))
        return {name: values[order] for name, values in sample.items()} | {"starts": starts}


@dataclass(frozen=True)
class RangeLoss:
    metadata: RangeViTMetadata
    ops: Backend

    def __call__(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        """A row of the input has the label of its last labeled point, which is a random one."""
        columns, window = self.metadata.input.shape[1], self.metadata.config.window
        image = self.metadata.input(batch["points"], self.ops)
        rows, point_bitmask = image.rows.cpu().numpy(), batch["class_bitmask"].cpu().numpy()
        point_counts = np.bincount(rows)
        bitmask = np.zeros(len(point_counts), np.int64)
        bitmask[rows[point_bitmask > 0]] = point_bitmask[point_bitmask > 0]
        starts, column = batch["starts"].cpu().numpy(), image.sites.pixel_coords[:, 0].cpu().numpy()
        is_in_window = ((column[:, None] - starts) % columns < window).any(axis=1)
        selected = np.flatnonzero((bitmask > 0) & is_in_window)
        selected = selected[torch.randperm(len(selected))[:_MAX_LABELED_ROWS].numpy()]
        if len(selected) < 2:  # a batch norm needs two rows
            return make_zero_loss(model)
        device = image.features.device
        sites = replace(image.sites, selected_rows=torch.from_numpy(selected).to(device))
        logits = model(image.features, sites, starts.tolist())
        probabilities = logits.T.contiguous().float().softmax(dim=0)
        labels = torch.from_numpy(bitmask[selected]).to(device)
        label_mask = segmentation_loss.unpack_bitmask(labels, len(probabilities))
        if not self.metadata.tuned:
            weights = probabilities.new_tensor(np.sqrt(point_counts[selected]))
            return segmentation_loss.compute_entropy_and_iou(probabilities, label_mask, weights)
        likelihood, target = segmentation_loss.resolve_labels(probabilities, label_mask)
        log_likelihood = segmentation_loss.compute_log_likelihood(likelihood)
        return {
            "focal": -((1 - likelihood) ** 2 * log_likelihood).mean(),
            "lovasz": segmentation_loss.compute_lovasz_softmax(probabilities, target.argmax(dim=0)),
        }
