"""FLAT's features of a cloud in any orientation, and pose hypotheses for two such clouds."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import cast

import numpy as np
import torch
from safetensors.torch import save

from pt3_perception.core.arrays import Array
from pt3_perception.core.poses import invert_transform
from pt3_perception.core.settings.localization import RegistrarSettings
from pt3_perception.localization.registration.landmarks import (
    estimate_up_vectors,
    level_points,
    select_landmarks,
)
from pt3_perception.localization.registration.ransac import Hypothesis, estimate_hypotheses
from pt3_perception.models.flat.network import MIN_SUPERPOINTS, EncodedCloud, Flat
from pt3_perception.models.weights.file import load_weights
from pt3_perception.models.weights.metadata import RegistrarMetadata
from pt3_perception.ops.backend_selection import choose_device
from pt3_perception.ops.downsampling import voxel_downsample

TOO_FEW_POINTS_REASON = "too few points to match"
NO_HYPOTHESIS_REASON = "FLAT's matches agree on no pose"


@dataclass(frozen=True)
class _MatcherConfig:
    min_point_count: int = 100
    """Points below which a cloud is not encoded."""
    inlier_distance: float = 0.9
    """Meters: one and a half of FLAT's finest voxels."""
    inlier_ratio: float = 0.25
    """Fraction of the largest inlier count that a hypothesis needs."""
    leveled_cosine: float = 0.97
    """Between `up` and z, above which the given heights are used."""


_CONFIG = _MatcherConfig()


class FlatMatcher:
    """The FLAT network, loaded on the device that `settings` names."""

    attention_passes: tuple[bool, ...] = (False, True)
    """Whether each pass of `propose_poses` uses attention. The ablation changes it."""

    def __init__(self, settings: RegistrarSettings) -> None:
        self.device = device = choose_device(settings.device)
        self.metadata, model = load_weights(settings.weights, RegistrarMetadata)
        self.model = cast("Flat", model.to(device))
        self.description = f"weights {settings.weights} on {device}; terms: {self.metadata.terms}"

    @cached_property
    def key(self) -> str:
        """Identifies the network, for caches of its features."""
        weights = save({name: tensor.cpu() for name, tensor in self.model.state_dict().items()})
        return hashlib.sha256(repr(self.metadata.config).encode() + weights).hexdigest()

    @property
    def needs_up_vector(self) -> bool:
        """Whether the network takes leveled clouds, and is not invariant to every rotation."""
        return not self.metadata.config.backbone.invariant

    @torch.inference_mode()
    def encode(self, points: Array, up: Array | None = None) -> EncodedCloud | None:
        """Features of `points`, in their frame; None if there are too few.

        `points` is (N, 3), or (N, 4) if they are leveled and have their heights above the ground.
        `up` is the unit vector opposite to gravity. Give it for both clouds of a pair, or neither;
        with `needs_up_vector` it is then estimated.
        """
        if len(points) < _CONFIG.min_point_count:
            return None
        leveled_from_points = np.eye(4)
        if not self.needs_up_vector:
            points = voxel_downsample(points[:, :3], self.metadata.config.backbone.cell)
            up_columns = np.broadcast_to(np.zeros(3) if up is None else up, points.shape)
            cloud = np.hstack([points, up_columns], dtype=np.float32)
        else:
            if points.shape[1] == 3 or up is None or up[2] < _CONFIG.leveled_cosine:
                up = estimate_up_vectors(points)[0] if up is None else up
                points, leveled_from_points = level_points(points, up, self.metadata.heights)
            cloud = select_landmarks(points)
        if len(cloud) < _CONFIG.min_point_count:
            return None
        pyramid = self.model.build_pyramid(cloud)
        if len(pyramid.patches) < MIN_SUPERPOINTS:
            return None
        encoded = self.model.encode(pyramid)
        pose = encoded.points.new_tensor(invert_transform(leveled_from_points))
        xyz, superpoints = (
            p @ pose[:3, :3].T + pose[:3, 3] for p in (encoded.points, encoded.superpoints)
        )
        return replace(encoded, points=xyz, superpoints=superpoints)

    def propose_poses(
        self, source: EncodedCloud, target: EncodedCloud, max_count: int
    ) -> Iterator[list[Hypothesis]]:
        """Yield up to `max_count` transforms from `source` to `target`, best first, for each pass.

        Attention settles on one layout of the two clouds. It finds more right matches, but loses
        all of them if that layout is wrong, so a pass without it comes first.
        """
        for use_attention in self.attention_passes:
            with torch.inference_mode():
                matches = self.model(source, target, use_attention=use_attention)
            hypotheses = estimate_hypotheses(matches, _CONFIG.inlier_distance, max_count)
            min_count = _CONFIG.inlier_ratio * max((h.inlier_count for h in hypotheses), default=0)
            yield [hypothesis for hypothesis in hypotheses if hypothesis.inlier_count > min_count]
