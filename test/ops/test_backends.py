"""Every backend matches the reference, and the reference matches torch's dense operations."""

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from sparse_inputs import CPU, make_random_sites
from torch.nn import functional

import pt3_perception as pt3
from pt3_perception.models.largekernel3d import network as largekernel3d
from pt3_perception.models.largekernel3d import unet
from pt3_perception.models.layers.sparse import fold_model
from pt3_perception.models.ptv3 import network as ptv3
from pt3_perception.ops import backend_selection, footprints
from pt3_perception.ops.cpu.backend import CpuBackend
from pt3_perception.ops.keys import pack_coords
from pt3_perception.ops.reference import Backend, get_tap_groups
from pt3_perception.ops.sites import Kernel, Sites

pytestmark = pytest.mark.usefixtures("large_tiles")
KERNELS = [
    Kernel.centered(3),
    Kernel.centered(3, dilation=2),
    Kernel((2, 2, 2), (2, 2, 2)),
    Kernel((3, 3, 3), (2, 2, 2), (1, 1, 0)),
    Kernel((1, 1, 3), (1, 1, 2)),
]


@pytest.fixture(scope="module", params=["torch", "cpu", "spconv", "triton"])
def backend_and_device(request):
    if request.param == "spconv":
        pytest.importorskip("spconv")
    device = backend_selection.choose_device("auto" if request.param == "triton" else "cpu")
    return backend_selection.choose_backend(request.param, device), device


def compute_dense_conv(x, weight, sites, outputs, kernel):
    volume = torch.zeros(*sites.grid.shape, x.shape[1])
    volume[tuple(sites.grid.coords.cpu().T)] = x
    filters = weight.permute(2, 1, 0).unflatten(2, kernel.size)
    geometry = kernel.stride, kernel.padding, kernel.dilation
    y = functional.conv3d(volume.permute(3, 0, 1, 2), filters, None, *geometry)
    return y.permute(1, 2, 3, 0)[tuple(outputs.grid.coords.cpu().T)]


@pytest.mark.parametrize("kernel", KERNELS, ids=str)
@pytest.mark.parametrize(("inputs", "outputs"), [(5, 9), (48, 80)])
def test_sparse_convolution_equals_dense(backend_and_device, kernel, inputs, outputs):
    ops, device = backend_and_device
    torch.manual_seed(0)
    sites = make_random_sites(ops, device)
    submanifold = kernel.stride == (1, 1, 1)
    targets, neighbors = (
        (sites, sites.get_submanifold_map(kernel)) if submanifold else sites.get_strided_map(kernel)
    )
    x, weight = torch.randn(len(sites), inputs), torch.randn(kernel.tap_count, inputs, outputs) / 8
    bias, residual = torch.randn(outputs), torch.randn(len(targets), outputs)
    on_device = [tensor.to(device) for tensor in (x, weight, bias)]
    actual = ops.conv(*on_device, neighbors, "gelu", residual.to(device))
    expected = functional.gelu(
        compute_dense_conv(x, weight, sites, targets, kernel) + bias + residual
    )
    torch.testing.assert_close(actual.cpu(), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("size", [3, 5, 7, 11, 17])
def test_partition_convolution_is_a_large_kernel_with_shared_weights(backend_and_device, size):
    ops, device = backend_and_device
    torch.manual_seed(0)
    sites, kernel = make_random_sites(ops, device, count=70), Kernel.centered(size)
    x, weight, embedding = (torch.randn(s) for s in ((len(sites), 16), (27, 16, 16), (size**3, 16)))
    shared = weight[get_tap_groups(size)]
    expected = compute_dense_conv(x, shared, sites, sites, kernel)
    expected += compute_dense_conv(
        torch.ones(len(x), 1), embedding[:, None] @ shared, sites, sites, kernel
    )
    on_device = [tensor.to(device) for tensor in (x, weight, embedding)]
    actual = ops.partition_conv(*on_device, None, sites.get_submanifold_map(kernel))
    torch.testing.assert_close(actual.cpu(), expected, atol=1e-3, rtol=1e-4)


def test_curve_codes_match_published_values(backend_and_device):
    ops, device = backend_and_device
    voxel = torch.tensor([[5, 3, 6]], device=device)
    assert [ops.compute_curve_codes(voxel, 3, curve).item() for curve in range(4)] == [
        350,
        238,
        400,
        176,
    ]
    assert [ops.compute_curve_codes(voxel, 4, curve).item() for curve in range(4)] == [
        350,
        238,
        304,
        390,
    ]
    large_coords = torch.randint(2**14, (300, 3), generator=torch.Generator().manual_seed(0))
    for curve in range(4):
        actual = ops.compute_curve_codes(large_coords.to(device), 14, curve).cpu()
        assert torch.equal(actual, Backend().compute_curve_codes(large_coords, 14, curve))


@given(st.integers(0, 10**6), st.integers(1, 400), st.tuples(*[st.integers(3, 40)] * 3))
def test_cpu_neighbor_maps_match_reference(seed, count, shape):
    cpu_sites, reference_sites = (
        make_random_sites(ops, CPU, count, shape, seed) for ops in (CpuBackend(), Backend())
    )
    assert torch.equal(cpu_sites.grid.keys, reference_sites.grid.keys)
    for kernel in KERNELS[:2]:
        assert torch.equal(
            cpu_sites.get_submanifold_map(kernel).table,
            reference_sites.get_submanifold_map(kernel).table,
        )
    a, b = (
        sites.get_strided_map(Kernel((3, 3, 3), (2, 2, 2), (1, 1, 1)))[1]
        for sites in (cpu_sites, reference_sites)
    )
    assert torch.equal(a.table, b.table)
    assert torch.equal(a.transpose().table, b.transpose().table)
    for actual, expected in zip(
        *(s.get_submanifold_map(Kernel.centered(7)).lists for s in (cpu_sites, reference_sites)),
        strict=True,
    ):
        assert actual.tolist() == expected.tolist()


def run_network(model, features, ops, device=CPU):
    sites = make_random_sites(ops, device, count=300, shape=(48, 40, 24))
    output = model(features[: len(sites)].to(device), sites)
    return output if isinstance(output, torch.Tensor) else torch.cat(list(output[1][0].values()), 1)


NETWORKS = {
    "ptv3": lambda: ptv3.PTv3(ptv3.COMPACT),
    "largekernel3d": lambda: largekernel3d.LargeKernel3D(largekernel3d.COMPACT),
    "unet": lambda: unet.LargeKernelUNet(unet.COMPACT),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_folded_networks_match_unfolded_reference(backend_and_device, name):
    ops, device = backend_and_device
    torch.manual_seed(0)
    model, features = NETWORKS[name](), torch.randn(300, 16)
    with torch.no_grad():
        for _ in range(5):  # gives the norms statistics to fold
            run_network(model, features, Backend())
        expected = run_network(model.eval(), features, Backend())
        fold_model(model)
        actual = run_network(model.to(device), features, ops, device)
    torch.testing.assert_close(actual.cpu(), expected, atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize("name", NETWORKS)
def test_cpu_gradients_match_reference(name):
    gradients = []
    for ops in (CpuBackend(), Backend()):
        torch.manual_seed(0)
        model = NETWORKS[name]().eval()
        run_network(model, torch.randn(300, 16), ops).square().mean().backward()
        gradients.append([parameter.grad for parameter in model.parameters()])
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-2)


@pytest.mark.parametrize("kernel", [*KERNELS[::2], "transposed", "partition", "norm"], ids=str)
def test_triton_gradients_match_reference(kernel):
    device, gradients, inputs = backend_selection.choose_device("auto"), [], []

    def create_input(*shape):
        inputs.append(torch.randn(shape).to(device).requires_grad_())
        return inputs[-1]

    for ops in (backend_selection.choose_backend("triton", device), Backend()):
        torch.manual_seed(0)
        sites = make_random_sites(ops, device)
        inputs.clear()
        if kernel == "norm":
            y = ops.layer_norm(
                create_input(700, 48), create_input(48), create_input(48), create_input(700, 48)
            )
        elif kernel == "partition":
            operands = [
                create_input(*shape) for shape in ((len(sites), 16), (27, 16, 16), (125, 16), (16,))
            ]
            y = ops.partition_conv(*operands, sites.get_submanifold_map(Kernel.centered(5)))
        else:
            neighbors = (
                sites.get_strided_map(KERNELS[3])[1].transpose() if kernel == "transposed"
                else sites.get_submanifold_map(kernel) if kernel.stride == (1, 1, 1)
                else sites.get_strided_map(kernel)[1]
            )  # fmt: skip
            x = create_input(len(neighbors.source), 20)
            weight = create_input(neighbors.kernel.tap_count, 20, 9)
            y = ops.conv(x, weight, create_input(9), neighbors, "gelu")
        gradients.append(torch.autograd.grad(y, inputs, torch.randn(y.shape).to(device)))
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-4)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
@pytest.mark.parametrize("name", NETWORKS)
def test_bfloat16_gradients_are_within_5_percent(name):
    device, gradients = torch.device("cuda"), []
    for ops in (backend_selection.choose_backend("triton", device), Backend()):
        torch.manual_seed(0)
        model = NETWORKS[name]().eval().to(device)
        with torch.autocast("cuda", torch.bfloat16, enabled=ops.name == "triton"):
            output = run_network(model, torch.randn(300, 16), ops, device)
        output.float().square().mean().backward()
        gradients.append(torch.cat([parameter.grad.flatten() for parameter in model.parameters()]))
    assert (gradients[0] - gradients[1]).norm() < 0.05 * gradients[1].norm()


def test_cubic_kernel_on_dense_single_layer_grid(backend_and_device):
    ops, device = backend_and_device
    torch.manual_seed(0)
    sites, kernel = make_random_sites(ops, device, shape=(3, 2, 1)), Kernel.centered(3)
    x, weight = torch.randn(6, 16), torch.randn(27, 16, 16)
    actual = ops.conv(x.to(device), weight.to(device), None, sites.get_submanifold_map(kernel))
    torch.testing.assert_close(
        actual.cpu(), compute_dense_conv(x, weight, sites, sites, kernel), atol=1e-4, rtol=0
    )


def test_tile_plan_skips_most_empty_taps(frames, monkeypatch):
    monkeypatch.setattr("pt3_perception.ops.gpu.launch.TILE_ROWS", 64)
    device, kernel = backend_selection.choose_device("auto"), Kernel.centered(5)
    points = torch.from_numpy(frames[0].scan.xyz)
    coords = (points[points.abs().amax(dim=1) < 7] / 0.25 + 32).long()
    sites = Sites.from_keys(
        pack_coords(coords.to(device)),
        (64,) * 3,
        backend_selection.choose_backend("triton", device),
    )[0]
    neighbors = sites.get_submanifold_map(kernel)
    issued = int(sites.backend._get_table(neighbors).tap_counts.sum()) * 128
    useful = int((neighbors.table >= 0).sum())
    assert useful <= issued < 2 * useful < 0.6 * neighbors.table.numel()


@pytest.mark.parametrize("count", [1, 2, 150])
def test_triton_suppression_matches_reference(count):
    device, rng = backend_selection.choose_device("auto"), np.random.default_rng(count)
    boxes = rng.uniform((-9, -9, 0, 0.5, 0.5, 1, -4), (9, 9, 1, 5, 2, 2, 4), (count, 7))
    boxes[::2, 6] = 0  # parallel edges
    boxes, scores, classes = (
        torch.from_numpy(values).to(device)
        for values in (boxes, rng.uniform(0.1, 1, count), rng.integers(2, size=count))
    )
    limits, mask = footprints.SuppressionLimits(0.2, 100, 40), scores > 0.15
    actual, expected = (
        (
            ops.merge_boxes(boxes, scores, classes),
            ops.suppress_boxes(footprints.get_footprints(boxes), scores, mask, limits),
        )
        for ops in (backend_selection.choose_backend("triton", device), Backend())
    )
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize(("count", "patch", "width"), [(1, 64, 16), (300, 128, 16), (700, 257, 64)])
def test_triton_attention_matches_reference(count, patch, width):
    device = backend_selection.choose_device("auto")
    torch.manual_seed(0)
    qkv, order = torch.randn(count, 6 * width, device=device), torch.randperm(count, device=device)
    actual = backend_selection.choose_backend("triton", device).patch_attention(
        qkv, order, 2, patch
    )
    torch.testing.assert_close(
        actual, Backend().patch_attention(qkv, order, 2, patch), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("backend", ["cpu", "triton"])
@pytest.mark.parametrize("name", ["ptv3", "largekernel3d"])
def test_low_precision_outputs_are_within_2_percent(backend, name):
    device = backend_selection.choose_device("auto" if backend == "triton" else "cpu")
    ops = backend_selection.choose_backend(backend, device, low_precision=True)
    backend_selection.check_backend(ops, device)
    torch.manual_seed(0)
    model, features = NETWORKS[name]().eval(), torch.randn(300, 16)
    with torch.no_grad():
        expected = run_network(model, features, Backend())
        actual = run_network(model.to(device), features, ops, device).cpu()
    assert (actual - expected).abs().max() < 0.02 * expected.abs().max()


@given(
    st.integers(1, 700),
    st.sampled_from([1, 7, 128, 300]),
    st.integers(1, 3),
    st.sampled_from([1, 8]),
)
def test_cpu_attention_matches_reference(count, patch, heads, scale):
    generator = torch.Generator().manual_seed(count)
    qkv = scale * torch.randn(count, 48 * heads, generator=generator)
    order = torch.randperm(count, generator=generator)
    actual, expected = (
        ops.patch_attention(qkv, order, heads, patch) for ops in (CpuBackend(), Backend())
    )
    torch.testing.assert_close(actual, expected, atol=2e-5 * scale**3, rtol=1e-4)


def test_reference_partition_convolution_passes_gradcheck():
    torch.manual_seed(0)
    sites = make_random_sites(Backend(), count=12, shape=(4, 4, 4))
    inputs = [
        torch.randn(shape, dtype=torch.double, requires_grad=True)
        for shape in ((len(sites), 2), (27, 2, 2), (125, 2))
    ]
    neighbors = sites.get_submanifold_map(Kernel.centered(5))
    assert torch.autograd.gradcheck(
        lambda *args: Backend().partition_conv(*args, None, neighbors), inputs, fast_mode=True
    )


def test_check_backend_accepts_correct_and_rejects_incorrect_kernels(backend_and_device):
    class FlippedTableBackend(Backend):
        def build_neighbor_table(self, *arguments):
            return super().build_neighbor_table(*arguments).flip(0)

    backend_selection.check_backend(*backend_and_device)
    with pytest.raises(AssertionError):
        backend_selection.check_backend(FlippedTableBackend(), CPU)


@pytest.mark.parametrize("device", ["gpu", "cuda:99", "cuda:x"])
def test_invalid_device_is_named_in_error(device):
    with pytest.raises(pt3.InputError, match=device):
        backend_selection.choose_device(device)


def test_box_merging_removes_duplicates_and_keeps_adjacent_boxes():
    car = np.array([0, 0, 0, 4.0, 1.8, 1.5, 0])
    offsets = [(0.1, 0, 0), (-0.1, 0, np.pi), (0, 2.0, 0), (2.0, 0, 0)]
    boxes = np.array([car + np.array([x, y, 0, 0, 0, 0, yaw]) for x, y, yaw in offsets])
    inputs = boxes, np.array([0.9, 0.89, 0.8, 0.5]), np.zeros(4, np.int64)
    rows, kept = CpuBackend().merge_boxes(*map(torch.from_numpy, inputs))
    assert rows.tolist() == [0, 2]
    np.testing.assert_allclose(kept[0], car, atol=0.01)


@given(st.integers(1, 300), st.integers(1, 20))
def test_cpu_top_class_matches_reference(rows, classes):
    logits = 30 * torch.randn(rows, classes, generator=torch.Generator().manual_seed(rows))
    inputs = logits, 1.5
    torch.testing.assert_close(
        CpuBackend().select_top_class(*inputs), Backend().select_top_class(*inputs)
    )


@given(st.sampled_from([16, 48, 2048]), st.sampled_from([1e-6, 1.0, 1e6]), st.booleans())
def test_int16_products_are_accurate_for_large_and_small_rows(inputs, scale, is_collinear):
    generator = torch.Generator().manual_seed(inputs)
    x = scale * torch.randn(20, inputs, generator=generator)
    weight = torch.randn(inputs, 20, generator=generator)
    weight = x.T.clone() if is_collinear else weight  # maximizes the dot products
    x[3], x[4] = 1e-4 * x[3], 0
    actual, expected = CpuBackend(low_precision=True).linear(x, weight, None), x @ weight
    assert ((actual - expected).abs() <= 2e-3 * expected.abs().amax(dim=1, keepdim=True)).all()


@given(st.integers(0, 200))
@example(0)
def test_cpu_box_merging_matches_reference(count):
    rng = np.random.default_rng(count)
    boxes = rng.uniform((-12, -12, 0, 0.5, 0.5, 1, -4), (12, 12, 1, 5, 2, 2, 4), (count, 7))
    inputs = list(
        map(torch.from_numpy, (boxes, rng.uniform(0.1, 1, count), rng.integers(2, size=count)))
    )
    torch.testing.assert_close(CpuBackend().merge_boxes(*inputs), Backend().merge_boxes(*inputs))
