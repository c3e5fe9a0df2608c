"""FLAT's losses on a batch of pairs, with one host synchronization."""

from __future__ import annotations

from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from pt3_perception.models.flat.geometric_attention import (
    compute_match_logits,
    compute_pairwise_distances,
)
from pt3_perception.models.flat.network import EncodedCloud, Flat, Tokens
from pt3_perception.models.flat.pyramid import list_index_arrays, make_pyramid
from pt3_perception.models.layers.kpconv import gather
from pt3_perception.training.registration.dataset import MATCH_RADIUS
from pt3_perception.training.task import Batch, get_sample_index


@dataclass(frozen=True)
class _LossConfig:
    min_overlap: float = 0.1
    """Overlap with its best partner from which a superpoint must be matched."""
    fine_pair_count: int = 32
    """Patch pairs per sample in the fine loss."""
    padding_position: float = 1000.0
    """Coordinate (m) of the padding superpoints, beyond every cloud."""


_CONFIG = _LossConfig()


def _join_clouds(batch: Batch, level_count: int) -> dict[str, Tensor]:
    """The pyramid arrays of one cloud that holds all sources and then all targets."""

    def join(name: str) -> Tensor:
        return torch.cat([batch[f"source_{name}"], batch[f"target_{name}"]])

    arrays = {f"points{level}": join(f"points{level}") for level in range(level_count)}
    counts = [join(f"points{level}_counts") for level in range(level_count)]
    for name, (query_level, level) in list_index_arrays(level_count).items():
        rows, starts = join(name), counts[level].cumsum(0) - counts[level]
        offsets = starts.repeat_interleave(counts[query_level], output_size=len(rows))
        arrays[name] = torch.where(rows >= 0, rows + offsets[:, None], -1)
    return arrays


def _select_tokens(
    cloud: EncodedCloud, counts: Tensor, starts: Tensor, max_count: int, token_count: int
) -> tuple[Tensor, Tokens]:
    """(B, n) rows of each cloud's most matchable superpoints, and their tokens."""
    ranks = torch.arange(max_count, device=counts.device)
    is_valid = ranks < counts[:, None]
    rows = starts[:, None] + ranks * is_valid
    scores = cloud.matchability.detach()[rows].masked_fill(~is_valid, -torch.inf)
    selected = scores.topk(min(token_count, max_count)).indices
    rows, mask = rows.gather(1, selected), is_valid.gather(1, selected)
    points = cloud.superpoints[rows].masked_fill(~mask[..., None], _CONFIG.padding_position)
    return rows, Tokens(gather(cloud.coarse, rows), points, mask)


def _average(values: Tensor, mask: Tensor) -> Tensor:
    return (values * mask).sum() / mask.sum().clamp(min=1)


def _compute_likelihoods(logits: Tensor, overlap: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Per row: the log-probabilities of its partners and of the dustbin, and its best overlap.

    `logits` has one more row and column than `overlap`. Partners count by their relative overlap.
    """
    best_overlap = overlap.amax(dim=-1, keepdim=True)
    log_probabilities = logits[..., :-1, :].log_softmax(dim=-1)
    matched = (log_probabilities[..., :-1].exp() * overlap).sum(dim=-1, keepdim=True)
    log_matched = (matched / best_overlap.clamp(min=1e-6) + 1e-12).log()
    return log_matched[..., 0], log_probabilities[..., -1], best_overlap[..., 0]


def _compute_descriptor_losses(cloud: EncodedCloud, overlap: Tensor) -> tuple[Tensor, Tensor]:
    """The encoder's contrastive loss, and the matchability's.

    The other scenes of the batch are negatives, as the rest of a map is in a global search.
    """
    logits = compute_match_logits(*cloud.coarse.split(list(overlap.shape)))
    forward, backward = (
        _compute_likelihoods(logits, overlap),
        _compute_likelihoods(logits.T, overlap.T),
    )
    log_matched = torch.cat([forward[0], backward[0]])
    is_matched = torch.cat([forward[2], backward[2]]) > _CONFIG.min_overlap
    matchability = functional.binary_cross_entropy_with_logits(
        cloud.matchability, log_matched.detach().exp().clamp(max=1).sqrt(), reduction="none"
    )
    return -_average(log_matched, is_matched), _average(matchability, is_matched)


def _compute_attention_loss(a: Tensor, b: Tensor, p: Tokens, q: Tokens, overlap: Tensor) -> Tensor:
    """A superpoint must select its partners or, if it has none, the dustbin."""
    logits = compute_match_logits(a, b, p.mask[:, :, None] & q.mask[:, None])
    losses = []
    for mask, arguments in ((p.mask, (logits, overlap)), (q.mask, (logits.mT, overlap.mT))):
        log_matched, log_dustbin, best_overlap = _compute_likelihoods(*arguments)
        losses.append(_average(log_matched, best_overlap > _CONFIG.min_overlap))
        losses.append(0.3 * _average(log_dustbin, mask & (best_overlap == 0)))
    return -torch.stack(losses).sum() / 2


def _compute_precision(a: Tensor, b: Tensor, mask: Tensor, overlap: Tensor) -> Tensor:
    """Of the source superpoints that have a partner, the fraction whose best match is one."""
    with torch.no_grad():
        best = compute_match_logits(a, b, mask)[:, :-1, :-1].argmax(dim=2, keepdim=True)
        has_partner = overlap.amax(dim=2) > _CONFIG.min_overlap
        return _average(overlap.gather(2, best)[..., 0] > 0, has_partner)


def _compute_fine_loss(
    network: Flat, cloud: EncodedCloud, batch: Batch, rows: Tensor, columns: Tensor
) -> Tensor:
    """Negative log-likelihood of the true point matches, and of the slack for the other points.

    `rows` and `columns` are the superpoints of all overlapping patch pairs. Those that inference
    would select are sampled most often.
    """
    matchability = cloud.matchability.detach().sigmoid()
    weights = batch["overlaps"] ** 2 * (matchability[rows] + matchability[columns])
    count = min(len(weights), _CONFIG.fine_pair_count * len(batch["overlaps_counts"]))
    sampled = (weights / (torch.empty_like(weights).exponential_() + 1e-9)).topk(count).indices
    rows, columns = rows[sampled], columns[sampled]
    plan = network.compute_transport_plan(cloud, cloud, (cloud.coarse,) * 2, rows, columns)
    distances = compute_pairwise_distances(
        batch["aligned"][cloud.patches[rows]], cloud.points[cloud.patches[columns]]
    )
    source_mask, target_mask = cloud.patch_mask[rows], cloud.patch_mask[columns]
    is_match = (distances < MATCH_RADIUS) & source_mask[:, :, None] & target_mask[:, None]
    is_target = functional.pad(is_match, (0, 1, 0, 1))
    is_target[:, :-1, -1] = source_mask & ~is_match.any(2)
    is_target[:, -1, :-1] = target_mask & ~is_match.any(1)
    return -_average((plan + 1e-9).log(), is_target)


def compute_registration_losses(model: nn.Module, batch: Batch) -> dict[str, Tensor]:
    """`batch` holds collated samples of `RegistrationDataset`."""
    network = cast("Flat", model)
    config = network.config
    counts = torch.stack([batch["source_patches_counts"], batch["target_patches_counts"]])
    max_counts = counts.amax(dim=1).tolist()
    starts = counts.flatten().cumsum(0).view_as(counts) - counts
    arrays = _join_clouds(batch, len(config.backbone.widths))
    cloud = network.encode(make_pyramid(arrays, config.backbone))

    source_count, target_count = len(batch["source_patches"]), len(batch["target_patches"])
    rows, columns = batch["patch_pairs"].T + starts[:, get_sample_index(batch, "patch_pairs")]
    overlap = batch["overlaps"].new_zeros(source_count, target_count)
    overlap[rows, columns - source_count] = batch["overlaps"]
    encoder_loss, matchability_loss = _compute_descriptor_losses(cloud, overlap)

    token_count = config.max_superpoints or max(max_counts)
    (p_rows, p), (q_rows, q) = (
        _select_tokens(cloud, counts[side], starts[side], max_counts[side], token_count)
        for side in (0, 1)
    )
    pair_mask = p.mask[:, :, None] & q.mask[:, None]
    overlap = overlap[p_rows[:, :, None], q_rows[:, None] - source_count] * pair_mask
    descriptors = network.attend_tokens(p, q)
    *anchor_losses, final_loss = (_compute_attention_loss(*d, p, q, overlap) for d in descriptors)
    return {
        "coarse": 0.5 * final_loss,
        "anchors": 0.5 * torch.stack(anchor_losses).mean(),
        "encoder": 0.7 * encoder_loss,
        "matchability": matchability_loss,
        "fine": _compute_fine_loss(network, cloud, batch, rows, columns),
        "_right": _compute_precision(*descriptors[-1], pair_mask, overlap),
        "_right_without_attention": _compute_precision(p.features, q.features, pair_mask, overlap),
    }
