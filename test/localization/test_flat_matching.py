"""FLAT's invariance and batching, the neighbor search, and the pose estimator."""

from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

import pt3_perception as pt3
from pt3_perception.core.poses import compute_pose_distance, make_yaw_transform, transform_points
from pt3_perception.io.clouds.files import write_pcd
from pt3_perception.localization.registration.ransac import estimate_hypotheses
from pt3_perception.models.flat.network import COMPACT, Flat, Matches, Tokens
from pt3_perception.models.flat.pyramid import build_pyramid_arrays, make_pyramid
from pt3_perception.ops.neighbors import find_nearest_neighbors
from pt3_perception.simulation.traversals import generate_traversals

RELEASE_1_REGISTRAR = Path(__file__).parents[1] / "formats/release-1/registrar.safetensors"


@pytest.fixture(scope="module")
def network():
    torch.manual_seed(0)
    return Flat(COMPACT).eval().requires_grad_(requires_grad=False)


@pytest.mark.parametrize(("count", "support_count"), [(1, 900), (12, 900), (5, 2)])
def test_neighbors_equal_those_of_a_kd_tree(count, support_count):
    rng = np.random.default_rng(count)
    queries, supports = (rng.normal(0, 3, (n, 3)).astype("f4") for n in (500, support_count))
    expected = KDTree(supports).query(queries, count, distance_upper_bound=1.4)[1]
    expected = np.where(expected == support_count, -1, expected).reshape(500, count)
    np.testing.assert_array_equal(find_nearest_neighbors(queries, supports, count, 1.4), expected)


def test_features_are_invariant_to_rotation_but_not_to_mirroring(network, frames):
    xyz = frames[0].scan.xyz[np.abs(frames[0].scan.xyz).max(axis=1) < 15]
    cloud = np.hstack([xyz, np.tile([0, 0, 1], (len(xyz), 1))], dtype="f4")
    arrays = build_pyramid_arrays(cloud, COMPACT.backbone, COMPACT.patch)

    def encode(matrix):
        both = np.kron(np.eye(2), matrix.T).astype("f4")
        tensors = {k: torch.from_numpy(v @ both if "points" in k else v) for k, v in arrays.items()}
        return network.encode(make_pyramid(tensors, COMPACT.backbone)).coarse

    expected = encode(np.eye(3))
    torch.testing.assert_close(
        encode(Rotation.random(random_state=0).as_matrix()), expected, atol=5e-3, rtol=0
    )
    assert (encode(np.diag([1.0, -1, 1])) - expected).abs().max() > 0.05


def test_padding_does_not_change_attention(network):
    torch.manual_seed(1)
    clouds = [
        Tokens(torch.randn(n, COMPACT.width), 40 * torch.rand(n, 3), torch.ones(n, dtype=bool))
        for n in (20, 70)
    ]

    def pad(tokens):
        padding = torch.randn(9, COMPACT.width), torch.full((9, 3), 1e3), torch.zeros(9, dtype=bool)
        return Tokens(*(torch.cat(pair)[None] for pair in zip(tokens, padding, strict=True)))

    results = network.attend_tokens(*map(pad, clouds))[-1], network.attend_tokens(*clouds)[-1]
    for padded, expected in zip(*results, strict=True):
        torch.testing.assert_close(padded[0, :-9], expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("seed", range(3))
def test_two_poses_are_recovered_among_94_percent_outliers(seed):
    rng = np.random.default_rng(seed)
    source, target = rng.uniform(-40, 40, (2, 1500, 3))
    poses = [make_yaw_transform(0, rng.uniform(-20, 20, 3)) for _ in range(2)]
    for index, (pose, rows) in enumerate(zip(poses, (slice(55), slice(55, 90)), strict=True)):
        pose[:3, :3] = Rotation.random(random_state=2 * seed + index).as_matrix()
        target[rows] = transform_points(pose, source[rows]) + rng.normal(0, 0.1, target[rows].shape)
    hypotheses = estimate_hypotheses(
        Matches(source, target, np.ones(1500), np.arange(1500)), 0.9, 4
    )
    assert [count for _, count in hypotheses] == [55, 35]
    for (actual, _), expected in zip(hypotheses, poses, strict=True):
        assert np.less(compute_pose_distance(actual, expected), (0.15, 0.3)).all()


def test_simulated_traversals_agree_in_the_world_frame():
    scans = [transform_points(pose, xyz) for _, xyz, pose in generate_traversals(0)]
    distances = KDTree(np.concatenate(scans[1:])).query(scans[0][::10])[0]
    assert len(scans) > 20
    assert np.median(distances) < 0.15


def test_release_1_weights_register_and_relocalize(frames, tmp_path):
    fit = pt3.Registrar.load(RELEASE_1_REGISTRAR)(frames[12].scan, frames[0].scan)
    assert fit.ok
    assert compute_pose_distance(frames[0].pose @ fit.transform, frames[12].pose)[0] < 0.1
    write_pcd(tmp_path / "map.pcd", transform_points(frames[0].pose, frames[0].scan.xyz))
    fix = pt3.Localizer.load(tmp_path / "map.pcd", weights=RELEASE_1_REGISTRAR)(frames[2].scan)
    assert compute_pose_distance(fix.transform, frames[2].pose)[0] < 0.1
