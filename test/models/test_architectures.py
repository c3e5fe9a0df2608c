"""Parts of the papers' architectures that no golden output covers."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sparse_inputs import make_random_sites

import pt3_perception as pt3
from pt3_perception.core.boxes import is_inside_box
from pt3_perception.core.poses import make_yaw_transform
from pt3_perception.models.largekernel3d import centerpoint
from pt3_perception.models.ptv3 import network as ptv3
from pt3_perception.models.ptv3 import pointcept
from pt3_perception.ops.footprints import compute_footprint_iou
from pt3_perception.ops.reference import Backend


def test_paper_configurations_have_the_published_sizes():
    with torch.device("meta"):
        sizes = [
            sum(p.numel() for p in c.build_model().parameters())
            for c in (pointcept.METADATA, centerpoint.METADATA)
        ]
    assert sizes == [46_159_312, 17_973_334]


@pytest.mark.parametrize(
    ("interaction", "second_block"),
    [
        ({}, [0, 1, 2, 3, 4, 5, 6, 7]),
        ({"shift_patch": True}, [2, 3, 4, 5, 6, 7, 0, 1]),
        ({"shift_dilation": 2}, [0, 2, 4, 6, 1, 3, 5, 7]),
    ],
)
def test_patch_interactions_regroup_every_second_block(interaction, second_block):
    config = replace(ptv3.COMPACT, patch=4, **interaction)
    sites = make_random_sites(Backend(), shape=(1, 1, 8))
    level = ptv3.Level(sites, [0], config)
    assert [level.get_order(block).tolist() for block in (0, 1)] == [list(range(8)), second_block]


def test_curves_are_shuffled_in_training_only():
    torch.manual_seed(0)
    model, sites = ptv3.PTv3(ptv3.COMPACT), make_random_sites(Backend())
    assert len({tuple(model._make_level(sites).curves) for _ in range(20)}) > 5
    assert {tuple(model.eval()._make_level(sites).curves) for _ in range(20)} == {(0, 1, 2, 3)}


FOOTPRINTS = st.tuples(
    *[st.floats(-2, 2)] * 2,
    *[st.floats(1, 5)] * 2,
    st.sampled_from([0, np.pi / 2]) | st.floats(-4, 4),
)


@given(FOOTPRINTS, FOOTPRINTS)
def test_footprint_iou_matches_monte_carlo_estimate(a, b):
    samples = np.random.default_rng(0).uniform(-6, 6, (400_000, 2))
    in_a, in_b = (
        is_inside_box(samples, box[:2], make_yaw_transform(box[4])[:2, :2], box[2:4] / 2)
        for box in np.array([a, b])
    )
    actual = compute_footprint_iou(torch.tensor([a, a]), torch.tensor([b, a])).tolist()
    assert actual == pytest.approx([(in_a & in_b).sum() / (in_a | in_b).sum(), 1], abs=0.03)


def test_checkpoint_loading_rejects_code_and_invalid_files(tmp_path):
    class FileOpener:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save({"state_dict": {}, "meta": FileOpener()}, tmp_path / "executable.pth")
    torch.save({"state_dict": {"x": torch.zeros(1)}}, tmp_path / "other.pth")
    (tmp_path / "page.pth").write_text("<html>Google Drive cannot scan this file</html>")
    for name, message in (
        ("executable", "would run .*open"),
        ("other", "neither"),
        ("page", "damaged"),
    ):
        with pytest.raises(pt3.InputError, match=message):
            pt3.Segmenter.load(tmp_path / f"{name}.pth")
    assert not (tmp_path / "ran").exists()


def test_segmenter_recovers_after_out_of_memory(frames, segmenter):
    def raise_out_of_memory(*_):
        hook.remove()
        raise torch.OutOfMemoryError

    hook = segmenter.model.register_forward_pre_hook(raise_out_of_memory)
    with pytest.raises(pt3.InputError, match="ran out of memory"):
        segmenter(frames[0].scan)
    assert len(segmenter(frames[0].scan).ids) == len(frames[0].scan)
