"""Weights files of format 1 keep their configuration, and compute what release 0.1.0 computed.

`formats/weights-1-outputs.npz` holds the input points, and `compute_outputs` of every file under
0.1.0. It is never regenerated: a difference means that users' models have changed.
"""

import json
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import pt3_perception as pt3
from pt3_perception.models.largekernel3d import box_coding
from pt3_perception.models.weights.file import load_weights
from pt3_perception.models.weights.metadata import ModelMetadata
from pt3_perception.ops import octrees
from pt3_perception.ops.reference import Backend

FORMATS = Path(__file__).parents[1] / "formats"
STORED = sorted(FORMATS.glob("weights-1/*"))
REGISTRAR = FORMATS / "release-1/registrar.safetensors"


def run_segmenter(metadata, model, points):
    voxels = metadata.input(torch.from_numpy(points), Backend())
    return {"logits": model(voxels.features, voxels.sites)[voxels.rows[::8]]}


def run_detector(metadata, model, points):
    """Two distant points keep the grid's edges, where strided layers clip, away from the cells."""
    corners = np.float32([[-60, -60, 1, 1, 0.5], [60, 60, 1, 1, 0.5]])
    selected = metadata.input.select_points(torch.from_numpy(np.concatenate([points, corners])))
    voxels = metadata.input(selected, Backend())
    cells, (head,) = model(voxels.features, voxels.sites)
    centers = box_coding.compute_cell_centers(cells, voxels, metadata.input.cell[0] * model.stride)
    is_interior = centers.abs().amax(dim=1) < 40
    outputs = {"centers": centers, "scores": head["hm"], "boxes": head["box"]}
    return {name: values[is_interior] for name, values in outputs.items()}


def run_registrar(metadata, model, points):
    source, target = (model.encode(model.build_pyramid(points[start::2, :4])) for start in (0, 1))
    coarse, patches = model.attend_superpoints(source, target), torch.arange(2)
    plan = model.compute_transport_plan(source, target, coarse, patches, patches)
    return {"coarse": coarse[0], "fine": source.fine[::16], "plan": plan.flatten(0, 1)}


def run_pct(metadata, model, points):
    objects = points[-4 * metadata.input.points :, :3].reshape(4, -1, 3).astype(float)
    clouds = torch.from_numpy(np.array([metadata.input(xyz)[0] for xyz in objects]))
    categories = torch.zeros(4, dtype=torch.long) if metadata.config.categories else None
    features = []  # compared too, since the tiny stored parts network has a constant head
    model.attention[-1].register_forward_hook(lambda _, __, output: features.append(output))
    outputs = model(clouds, Backend(), categories)
    return {"outputs": outputs.flatten(0, -2), "features": features[0].flatten(0, -2)}


def run_octree(metadata, model, points):
    grid = np.zeros((metadata.config.resolution,) * 3, bool)
    grid[3:14, 5:12, 2:9] = True
    return {"probabilities": torch.cat(model(octrees.encode_grid(grid), 0)).softmax(dim=1)}


RUNNERS = {
    "segmenter": run_segmenter,
    "detector": run_detector,
    "registrar": run_registrar,
    "classifier": run_pct,
    "parts": run_pct,
    "normals": run_pct,
    "shapes": run_octree,
}


@torch.inference_mode()
def compute_outputs(path, points):
    """(rows, channels) arrays by `file/output`, for (N, 5) x, y, z, height and intensity."""
    metadata, model = load_weights(path, ModelMetadata)
    outputs = RUNNERS[metadata.role](metadata, model, points)
    return {f"{path.stem}/{name}": values.numpy() for name, values in outputs.items()}


def read_stored_metadata(path):
    with safe_open(path, "pt") as file:
        return json.loads(file.metadata()["card"])


def write_with_metadata(path, source, metadata):
    save_file(load_file(source), path, {"pt3_format": "1", "card": json.dumps(metadata)})
    return path


def assert_golden_outputs(path):
    with np.load(FORMATS / "weights-1-outputs.npz") as golden:
        actual = compute_outputs(path, golden["points"])
        assert set(actual) == {name for name in golden if name.startswith(f"{path.stem}/")}
        for name, values in actual.items():
            # Relative to the variation between rows: a small network's outputs are mostly bias.
            tolerance = 2e-3 * golden[name].std(axis=0).max()
            np.testing.assert_allclose(values, golden[name], rtol=0, atol=tolerance, err_msg=name)


@pytest.mark.parametrize("path", [*STORED, REGISTRAR], ids=lambda path: path.stem)
def test_stored_weights_compute_their_golden_outputs(path):
    assert_golden_outputs(path)


@pytest.mark.parametrize("path", [FORMATS / "weights-1/flat.safetensors", REGISTRAR])
def test_golden_outputs_detect_a_changed_neighbor_count(path, tmp_path):
    metadata = read_stored_metadata(path)
    del metadata["config"]["backbone"]["neighbours"]
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        assert_golden_outputs(write_with_metadata(tmp_path / path.name, path, metadata))


def test_released_registrar_keeps_its_configuration():
    assert asdict(load_weights(REGISTRAR, ModelMetadata)[0].config) == {
        "backbone": {
            "cell": 0.6,
            "radius": 2.5,
            "influence": 1.5,
            "neighbours": 20,
            "widths": (64, 96, 128, 192),
            "decoder_widths": (32, 64, 96),
            "norm": "point",
            "upright": True,
            "invariant": False,
            "extra_blocks": 0,
        },
        "width": 96,
        "geometry_width": 16,
        "geometry_base": 30.0,
        "rounds": 3,
        "patch": 32,
        "patch_matches": 128,
        "sinkhorn_steps": 10,
        "cross_attention": "geometric",
        "decode_from": "encoder",
        "anchors": 32,
        "scores": "gaussian",
        "max_superpoints": None,
    }


def find_objects(value):
    """Every JSON object in `value`, at any depth."""
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    for child in value if isinstance(value, list) else ():
        yield from find_objects(child)


@pytest.mark.parametrize("path", STORED, ids=lambda path: path.stem)
def test_unknown_key_is_rejected_at_every_depth(path, tmp_path):
    metadata = read_stored_metadata(path)
    for mapping in list(find_objects(metadata)):
        mapping["misspelled_key"] = "a value that no field accepts"
        with pytest.raises(pt3.InputError, match="misspelled_key"):
            load_weights(write_with_metadata(tmp_path / path.name, path, metadata), ModelMetadata)
        del mapping["misspelled_key"]
