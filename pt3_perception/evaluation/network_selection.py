"""Which networks `pt3 eval` scores on a dataset, from `--config`, `--weights` and `--against`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from pt3_perception.core.errors import InputError
from pt3_perception.core.settings.pipeline import PipelineSettings
from pt3_perception.evaluation.metrics.box_summary import require_known_box_class
from pt3_perception.evaluation.networks import Networks
from pt3_perception.io.config import read_config
from pt3_perception.io.datasets.index import DatasetSample
from pt3_perception.io.datasets.label_set_selection import (
    apply_default_label_set,
    apply_trained_label_ids,
)
from pt3_perception.io.datasets.label_sets import get_scored_labels
from pt3_perception.models.weights import hub
from pt3_perception.models.weights.file import load_weights
from pt3_perception.models.weights.metadata import ModelMetadata
from pt3_perception.perception.detector import Detector
from pt3_perception.perception.segmenter import Segmenter

_ROLES = ("segmenter", "detector")


class NetworkSelection(NamedTuple):
    config: Path | None
    namespace: str | None
    weights: str | None
    """Replaces the weights of the network that it is for. The other network is then not scored."""
    against: str | None
    """The baseline: weights, as in `weights`, or a YAML config."""

    def load_networks(
        self, samples: Sequence[DatasetSample], label_set: str | None
    ) -> tuple[Networks, Networks]:
        """Return the networks that `samples` can score, and their baseline. Sets the label sets."""
        settings = baseline_settings = read_config(self.config, self.namespace)
        has_truth = (
            any(sample.labels for sample in samples),
            any(sample.boxes is not None for sample in samples),
        )
        roles = {role for role, is_scored in zip(_ROLES, has_truth, strict=True) if is_scored}
        if self.weights:
            settings = _replace_weights(settings, self.weights)
        if self.against and Path(self.against).suffix in (".yaml", ".yml"):
            baseline_settings = read_config(self.against, self.namespace)
        elif self.against:
            baseline_settings = _replace_weights(baseline_settings, self.against)
        roles = {r for r in roles if getattr(settings, r) and getattr(baseline_settings, r)}
        networks = _load(settings, roles)
        if label_set:
            get_scored_labels(label_set)  # validates the name
            apply_default_label_set(samples, label_set)
        elif networks.segmenter and (label_ids := networks.segmenter.metadata.label_ids):
            apply_trained_label_ids(samples, label_ids)
        if networks.detector:
            true_names = {box.name for sample in samples for box in sample.boxes or ()}
            require_known_box_class(true_names, networks.detector.metadata.classes)
        return networks, _load(baseline_settings, roles if self.against else set())


def _load(settings: PipelineSettings, roles: set[str]) -> Networks:
    return Networks(
        Segmenter(settings.segmenter) if settings.segmenter and "segmenter" in roles else None,
        Detector(settings.detector) if settings.detector and "detector" in roles else None,
    )


def _replace_weights(settings: PipelineSettings, weights: str) -> PipelineSettings:
    """Set `weights` for the networks that they are for, and disable the others."""
    roles, changes = _find_roles(weights, settings), dict[str, object]()
    for role in _ROLES:
        network_settings = getattr(settings, role) if role in roles else None
        changes[role] = network_settings and network_settings.model_copy(
            update={"weights": weights}
        )
    return settings.model_copy(update=changes)


def _find_roles(weights: str, settings: PipelineSettings) -> Sequence[str]:
    if weights in hub.PUBLISHED:
        return [hub.PUBLISHED[weights].role]
    if weights == "rangevit":
        return ["segmenter"]
    if not Path(weights).expanduser().is_file():
        return _ROLES  # a name for each network's weights; loading reports an unknown one
    encoder = settings.segmenter.encoder if settings.segmenter else None
    if (role := load_weights(Path(weights), ModelMetadata, encoder)[0].role) not in _ROLES:
        raise InputError(f"{weights} holds a {role}, not a segmenter or a detector: see --of")
    return [role]
