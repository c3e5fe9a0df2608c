"""FLAT (Wang et al., 3DV 2025), from its published description: point matches for two clouds.

The paper's equations for its cross-attention were not available, so that layer may differ.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from pt3_perception.core.arrays import Array
from pt3_perception.models.flat.geometric_attention import (
    GeometricAttention,
    GeometricEmbedding,
    compute_cross_geometry,
    compute_gaussian_scores,
    compute_pairwise_distances,
    compute_self_geometry,
    compute_softmax_scores,
)
from pt3_perception.models.flat.pyramid import PatchPyramid, build_pyramid_arrays, make_pyramid
from pt3_perception.models.layers.kpconv import Decoder, Encoder, KPConvConfig, Pyramid, gather

MIN_SUPERPOINTS = 4
"""The angle embedding needs each superpoint's three nearest neighbors."""
_MIN_MATCH_PROBABILITY = 0.02
"""A point pair with less mass in the transport plan is not a match."""


@dataclass(frozen=True)
class FlatConfig:
    """The defaults are the paper's KITTI network. Weights files store these fields."""

    backbone: KPConvConfig = KPConvConfig()  # noqa: RUF009 (it is frozen)
    width: int = 256
    """Channels of the superpoint transformer."""
    geometry_width: int = 256
    """Channels of the geometric embeddings."""
    geometry_base: float = 10000.0
    """Base of the geometric progression of their sinusoids' wavelengths."""
    rounds: int = 3
    """Number of pairs of self-attention and cross-attention layers."""
    patch: int = 64
    """Maximum points per superpoint."""
    patch_matches: int = 256
    """Number of superpoint matches that are refined to point matches."""
    sinkhorn_steps: int = 100
    """Sinkhorn iterations."""
    cross_attention: Literal["geometric", "plain"] = "geometric"
    """`plain` is GeoTransformer's, for the ablation."""
    decode_from: Literal["transformer", "encoder"] = "transformer"
    """The decoder's input. With `encoder`, a cloud's fine features can be cached across pairs."""
    anchors: int = 32
    """Mutual matches from which the cross-attention's geometry is computed."""
    scores: Literal["gaussian", "softmax"] = "gaussian"
    """Superpoint match scores: GeoTransformer's, or a dual softmax with dustbins."""
    max_superpoints: int | None = None
    """If set, a learned matchability selects this many for attention, and so skips bare ground."""

    @property
    def superpoint_voxel_size(self) -> float:
        """The voxel size (m) of the backbone's coarsest level."""
        return float(self.backbone.cell * 2 ** (len(self.backbone.widths) - 1))


COMPACT = FlatConfig(
    backbone=KPConvConfig(
        cell=0.6,
        radius=2.5,
        neighbours=16,
        widths=(64, 128, 192, 256),
        decoder_widths=(32, 64, 128),
        norm="point",
        invariant=True,
        extra_blocks=1,
    ),
    width=96,
    geometry_width=16,
    geometry_base=30.0,
    patch=40,
    patch_matches=128,
    sinkhorn_steps=10,
    decode_from="encoder",
    anchors=48,
    scores="softmax",
    max_superpoints=256,
)


@dataclass(frozen=True, eq=False)
class EncodedCloud:
    """The features of one cloud that do not depend on the other."""

    points: Tensor
    """(N, 3) points of the finest level."""
    superpoints: Tensor
    """(S, 3) points of the coarsest level."""
    coarse: Tensor
    """(S, width) superpoint features."""
    patches: Tensor
    """(S, patch) rows of `points`, nearest to the superpoint first."""
    patch_mask: Tensor
    """(S, patch); false where `patches` is padding."""
    fine: Tensor | tuple[list[Tensor], Pyramid]
    """(N, channels) point features or, if they depend on the pair, the decoder's skip inputs."""
    matchability: Tensor
    """(S,) logit of the probability that a superpoint's nearest descriptor is its true match."""

    def select_superpoints(self, rows: Tensor) -> EncodedCloud:
        names = "superpoints", "coarse", "patches", "patch_mask", "matchability"
        return replace(self, **{name: getattr(self, name)[rows] for name in names})


class Tokens(NamedTuple):
    """The superpoints of a cloud, or of a padded batch of clouds, as attention takes them."""

    features: Tensor
    points: Tensor
    """Padding must lie far from the cloud, so that it is no point's nearest neighbor."""
    mask: Tensor


class Matches(NamedTuple):
    """Point correspondences. `source` and `target` are (M, 3), each in its own cloud's frame."""

    source: Array
    target: Array
    confidence: Array
    patch: Array
    """(M,) index of the superpoint match that each correspondence refines."""


class Flat(nn.Module):
    """Coarse-to-fine matching: superpoints by attention, then their points by optimal transport.

    `within` and `across` are the self-attention and cross-attention layers, `describe` is the
    output projection, and `slack` is the score of Sinkhorn's dustbin.
    """

    def __init__(self, config: FlatConfig) -> None:
        super().__init__()
        self.config = config
        backbone, width, geometry_width = config.backbone, config.width, config.geometry_width
        decodes_from_encoder = config.decode_from == "encoder"
        fine_width = backbone.decoder_widths[0]
        self.encoder = Encoder(backbone)
        self.decoder = Decoder(backbone.widths[-1] if decodes_from_encoder else width, backbone)
        self.project = nn.Linear(backbone.widths[-1], width)
        self.self_embedding = GeometricEmbedding(geometry_width, config.geometry_base)
        self.cross_embedding = GeometricEmbedding(geometry_width, config.geometry_base)
        self.within, self.across = (
            nn.ModuleList(GeometricAttention(width, geometry_width) for _ in range(config.rounds))
            for _ in range(2)
        )
        self.describe = nn.Linear(width, width)
        self.point_embedding = GeometricEmbedding(
            min(geometry_width, fine_width), config.geometry_base, angles=False
        )
        self.point_attention = GeometricAttention(fine_width, min(geometry_width, fine_width))
        self.point_output = nn.Linear(fine_width, fine_width)
        self.slack = nn.Parameter(torch.ones(()))
        self.matchability = None
        if config.max_superpoints:
            self.matchability = nn.Sequential(
                nn.Linear(backbone.widths[-1], width), nn.ReLU(), nn.Linear(width, 1)
            )

    def build_pyramid(self, cloud: Array) -> PatchPyramid:
        """`cloud` is as for `build_pyramid_arrays`."""
        arrays = build_pyramid_arrays(cloud, self.config.backbone, self.config.patch)
        tensors = {name: torch.from_numpy(a).to(self.slack.device) for name, a in arrays.items()}
        return make_pyramid(tensors, self.config.backbone)

    def encode(self, pyramid: PatchPyramid) -> EncodedCloud:
        levels = self.encoder(pyramid)
        decodes_from_encoder = self.config.decode_from == "encoder"
        fine = (
            self.decoder(levels[-1], levels, pyramid) if decodes_from_encoder else (levels, pyramid)
        )
        top = levels[-1].detach()
        matchability = self.matchability(top) if self.matchability else torch.zeros_like(top)
        return EncodedCloud(
            pyramid.points[0],
            pyramid.points[-1],
            self.project(levels[-1]),
            pyramid.patches.clamp(min=0),
            pyramid.patches >= 0,
            fine,
            matchability[:, 0],
        )

    def compute_scores(self, a: Tensor, b: Tensor, pair_mask: Tensor) -> Tensor:
        """(..., n, m) match scores of two sets of descriptors; 0 outside `pair_mask`."""
        is_softmax = self.config.scores == "softmax"
        return (compute_softmax_scores if is_softmax else compute_gaussian_scores)(a, b, pair_mask)

    def attend_tokens(self, p: Tokens, q: Tokens) -> list[tuple[Tensor, Tensor]]:
        """Both clouds' descriptors: those that select each round's anchors, then the final ones."""
        config, distance_unit = self.config, self.config.superpoint_voxel_size
        embedding_p, embedding_q = (
            self.self_embedding(*compute_self_geometry(c.points, distance_unit)) for c in (p, q)
        )
        describe = self.describe if config.scores == "softmax" else nn.Identity()
        pair_mask, descriptors = p.mask[..., None] & q.mask[..., None, :], []
        a, b = p.features, q.features
        for self_attention, cross_attention in zip(self.within, self.across, strict=True):
            a = self_attention(a, a, embedding_p, p.mask)
            b = self_attention(b, b, embedding_q, q.mask)
            descriptors.append((describe(a), describe(b)))
            if config.cross_attention == "geometric":
                with torch.no_grad():
                    scores = self.compute_scores(*descriptors[-1], pair_mask)
                    geometry = compute_cross_geometry(
                        p.points, q.points, scores, distance_unit, config.anchors
                    )
                embedded = self.cross_embedding(*geometry)
            else:
                embedded = a.new_zeros(*pair_mask.shape, config.geometry_width)
            a = cross_attention(a, b, embedded, q.mask)
            b = cross_attention(b, a, embedded.transpose(-2, -3), p.mask)
        return [*descriptors, (self.describe(a), self.describe(b))]

    def attend_superpoints(self, p: EncodedCloud, q: EncodedCloud) -> tuple[Tensor, Tensor]:
        """Each cloud's (S, width) superpoint features after self-attention and cross-attention."""
        tokens = (
            Tokens(c.coarse, c.superpoints, torch.ones_like(c.patch_mask[:, 0])) for c in (p, q)
        )
        return self.attend_tokens(*tokens)[-1]

    def prune_superpoints(self, cloud: EncodedCloud) -> EncodedCloud:
        """Keep the `max_superpoints` with the highest matchability."""
        count = self.config.max_superpoints
        if count is None or count >= len(cloud.superpoints):
            return cloud
        return cloud.select_superpoints(cloud.matchability.topk(count).indices)

    def decode_points(self, cloud: EncodedCloud, coarse: Tensor) -> Tensor:
        """(N, channels) point features. `coarse` is used only if they depend on the pair."""
        return cloud.fine if isinstance(cloud.fine, Tensor) else self.decoder(coarse, *cloud.fine)

    def _compute_patch_features(
        self, cloud: EncodedCloud, coarse: Tensor, patch_indices: Tensor
    ) -> Tensor:
        fine, inverse = self.decode_points(cloud, coarse), None
        if not self.training:  # `unique` would make a GPU wait for the host
            patch_indices, inverse = torch.unique(patch_indices, return_inverse=True)
        x, points = (
            gather(values, cloud.patches[patch_indices]) for values in (fine, cloud.points)
        )
        geometry = self.point_embedding(
            compute_pairwise_distances(points, points) / self.config.backbone.cell
        )
        x = self.point_output(self.point_attention(x, x, geometry, cloud.patch_mask[patch_indices]))
        return x if inverse is None else gather(x, inverse)

    def compute_transport_plan(
        self,
        p: EncodedCloud,
        q: EncodedCloud,
        coarse: tuple[Tensor, Tensor],
        rows: Tensor,
        columns: Tensor,
    ) -> Tensor:
        """(pairs, patch + 1, patch + 1) match probabilities; the last row and column are slack.

        Pair `i` is patch `rows[i]` of `p` and patch `columns[i]` of `q`.
        """
        a = self._compute_patch_features(p, coarse[0], rows)
        b = self._compute_patch_features(q, coarse[1], columns)
        scores = a @ b.transpose(1, 2) / a.shape[2] ** 0.5
        steps = self.config.sinkhorn_steps
        return run_sinkhorn(scores, self.slack, p.patch_mask[rows], q.patch_mask[columns], steps)

    def forward(self, p: EncodedCloud, q: EncodedCloud, *, use_attention: bool = True) -> Matches:
        """Without `use_attention`, superpoints are matched by the encoder's descriptors alone."""
        p, q = self.prune_superpoints(p), self.prune_superpoints(q)
        coarse = self.attend_superpoints(p, q) if use_attention else (p.coarse, q.coarse)
        scores = self.compute_scores(*coarse, p.patch_mask[:, :1] & q.patch_mask[:, 0])
        patch_scores, flat_indices = scores.flatten().topk(
            min(self.config.patch_matches, scores.numel())
        )
        rows, columns = flat_indices // scores.shape[1], flat_indices % scores.shape[1]
        plan = self.compute_transport_plan(p, q, coarse, rows, columns)[:, :-1, :-1]
        is_maximum = (plan == plan.amax(1, keepdim=True)) | (plan == plan.amax(2, keepdim=True))
        pair, i, j = torch.nonzero(is_maximum & (plan > _MIN_MATCH_PROBABILITY), as_tuple=True)
        source, target = p.points[p.patches[rows[pair], i]], q.points[q.patches[columns[pair], j]]
        confidence = patch_scores[pair] * plan[pair, i, j]
        fields = source.double(), target.double(), confidence.double(), pair
        return Matches(*(values.cpu().numpy() for values in fields))


def run_sinkhorn(
    scores: Tensor, slack: Tensor, row_mask: Tensor, column_mask: Tensor, iteration_count: int
) -> Tensor:
    """Optimal transport with a slack row and column. Rows and columns in the masks sum to 1.

    Scores are clamped, so the scaling form is as stable as the log form, and far cheaper.
    """
    shifted = functional.pad((scores - slack).clamp(-20, 20), (0, 1, 0, 1))
    row_mass, column_mass = (
        torch.cat([mask, other_mask.sum(dim=1, keepdim=True)], dim=1).to(scores)
        for mask, other_mask in ((row_mask, column_mask), (column_mask, row_mask))
    )
    gibbs = shifted.exp()
    u, v = row_mass, column_mass
    for _ in range(iteration_count):
        u = row_mass / ((gibbs * v[:, None]).sum(dim=2) + 1e-20)
        v = column_mass / ((gibbs * u[:, :, None]).sum(dim=1) + 1e-20)
    return gibbs * u[:, :, None] * v[:, None]
