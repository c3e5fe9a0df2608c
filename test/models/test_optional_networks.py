"""PCT, ViT with RangeViT, and the Octree Transformer, as architectures."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

from pt3_perception.models.octree_transformer import network as octree
from pt3_perception.models.octree_transformer.sampling import sample_octree
from pt3_perception.models.pct import network as pct
from pt3_perception.models.rangevit import network as rangevit
from pt3_perception.models.rangevit.range_image import RangeProjection
from pt3_perception.models.vit.importer import load_vit
from pt3_perception.ops import octrees
from pt3_perception.ops.reference import Backend
from pt3_perception.ops.sampling import sample_farthest_points

SEEDS = st.integers(0, 10**6)
SCHEMES = st.tuples(
    st.sampled_from([(0, 1), (0, 8)]),
    st.sampled_from([(0, 1), (0, 4), (1, 2)]),
    st.sampled_from([(0, 8), (1, 8), (2, 1)]),
    st.sampled_from([(0, 2), (1, 4), (2, 8)]),
)


def test_pct_parameter_count_matches_paper():
    model = pct.PCT(pct.PCTConfig()).eval()
    assert round(sum(weight.numel() for weight in model.parameters()) / 1e6, 2) == 2.88
    assert model(torch.randn(2, 1024, 3), Backend()).shape == (2, 40)
    parts = pct.PCT(pct.PAPER_PARTS).eval()
    assert parts.first.weight.shape == (3136, 512)
    assert parts(torch.randn(2, 50, 3), Backend(), torch.tensor([0, 15])).shape == (2, 50, 50)


def test_offset_attention_is_attention_with_a_bias_on_each_key():
    torch.manual_seed(0)
    layer, x = pct.OffsetAttention(16).eval(), torch.randn(2, 30, 16)
    energy = layer.query(x) @ layer.query(x).mT
    attended = (energy - energy.logsumexp(dim=2)[:, None]).softmax(dim=2) @ layer.value(x)
    torch.testing.assert_close(
        layer(x, Backend()), x + layer.offset.forward_batch(x - attended, Backend())
    )


@given(SEEDS, st.integers(1, 60))
def test_farthest_point_sampling_maximizes_distance(seed, count):
    xyz = np.random.default_rng(seed).normal(size=(count, 3))
    rows = sample_farthest_points(xyz, 40)
    assert len(set(rows)) == min(count, 40)
    for sample_count in range(1, min(count, 40)):
        distances = np.linalg.norm(xyz[:, None] - xyz[rows[:sample_count]], axis=2).min(axis=1)
        assert distances[rows[sample_count]] == pytest.approx(distances.max(), rel=1e-4)


@pytest.mark.parametrize("name", ["google/vit-base-patch16-224", "facebook/dinov2-small"])
def test_vit_matches_transformers(hub, name):
    model, is_vit = load_vit(name), "google" in name
    reference_class = transformers.ViTForImageClassification if is_vit else transformers.AutoModel
    reference, generator = (
        reference_class.from_pretrained(name).eval(),
        torch.Generator().manual_seed(0),
    )
    for shape in ((224, 224), (112, 336)):
        images = torch.randn(1, 3, *shape, generator=generator)
        with torch.no_grad():
            tokens, options = model(images), {"interpolate_pos_encoding": True} if is_vit else {}
            expected = reference.base_model(images, **options).last_hidden_state
            torch.testing.assert_close(tokens, expected, atol=1e-4, rtol=0)
            if is_vit:
                torch.testing.assert_close(
                    model.head(tokens[:, 0]),
                    reference.classifier(expected[:, 0]),
                    atol=1e-4,
                    rtol=0,
                )


def test_range_image_keeps_nearest_point_and_every_point_gets_logits():
    points = torch.tensor([[20, 0.01, 1.73, 0, 0.5], [10, 0.005, 1.73, 0, 0.5], [0, 8, 0, 0, 0.5]])
    image = RangeProjection()(points, Backend())
    assert torch.nonzero(image.features.any(dim=0)).tolist() == [[6, 1023], [34, 512]]
    assert image.features[0, 6, 1023] == pytest.approx(10 / 12 - 1)
    encoder = replace(rangevit.RangeViTConfig().encoder, depth=1)
    model = rangevit.RangeViT(rangevit.RangeViTConfig(width=16, encoder=encoder)).eval()
    logits = model(image.features, image.sites, [400, 900])[image.rows]
    assert logits.shape == (3, 16)


def make_random_grid(rng):
    return ndimage.gaussian_filter(rng.normal(size=(16, 16, 16)), 2.5) > 0.02 * rng.random()


def make_small_transformer(schemes):
    torch.manual_seed(0)
    model = octree.OctreeTransformer(octree.OctreeConfig(2, 16, 2, 2, 8, schemes)).eval()
    for weight in model.requires_grad_(requires_grad=False).parameters():
        weight += 0.2 * torch.randn_like(weight)
    return model


@given(SEEDS)
def test_octree_encoding_round_trips(seed):
    grid = make_random_grid(np.random.default_rng(seed))
    np.testing.assert_array_equal(
        octrees.decode_levels(octrees.encode_grid(grid)) == octrees.FULL, grid
    )


@given(SEEDS, SCHEMES, st.integers(0, 3))
def test_octree_transformer_is_causal(seed, schemes, level_index):
    rng, model = np.random.default_rng(seed), make_small_transformer(schemes)
    grid = make_random_grid(rng)
    grid[:2, 0, 0] = True, False  # so that every level has cells
    levels = octrees.encode_grid(grid)
    before, values = torch.cat(model(levels, 1)), levels[level_index].values.copy()
    row = rng.integers(len(values) - 1)
    values[row] = (values[row] + rng.integers(2)) % 3 + 1
    after = torch.cat(
        model([*levels[:level_index], levels[level_index]._replace(values=values)], 1)
    )
    end = sum(len(level.values) for level in levels[:level_index]) + row + 1
    torch.testing.assert_close(after[:end], before[:end], atol=1e-4, rtol=1e-5)
    assert (after[end] - before[end]).abs().max() > 1e-4


@settings(max_examples=10)
@given(SEEDS, SCHEMES)
def test_cached_decoding_matches_teacher_forced_logits(seed, schemes):
    model, rng = make_small_transformer(schemes), np.random.default_rng(seed)
    levels = sample_octree(model, 0, 1.0, np.random.default_rng(seed))
    for logits, level in zip(model(levels, 0), levels, strict=False):
        expected = (logits.numpy() + rng.gumbel(size=logits.shape)).argmax(axis=1) + octrees.EMPTY
        np.testing.assert_array_equal(level.values, expected)


def test_sampling_preserves_given_coarse_levels():
    model, rng = make_small_transformer(((0, 1), (0, 4), (1, 8), (2, 8))), np.random.default_rng(0)
    coarse = octrees.encode_grid(make_random_grid(rng))[:3]
    masks = [octrees.decode_levels(coarse[: n + 1])[..., None] == (1, 2, 3) for n in range(3)]
    sampled = sample_octree(model, 1, 1.0, rng, masks)
    np.testing.assert_array_equal(octrees.decode_levels(sampled[:3]), octrees.decode_levels(coarse))
