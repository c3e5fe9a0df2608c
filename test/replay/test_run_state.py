"""A run's checkpoint holds all of its state, as arrays and JSON, and never a pickle."""

import pickle
from array import array
from collections import deque
from dataclasses import replace
from io import BytesIO
from zipfile import ZipFile

import numpy as np
import pytest
from support import write_bag

import pt3_perception as pt3
from pt3_perception.core.poses import transform_points
from pt3_perception.io.clouds.files import write_pcd
from pt3_perception.io.results.run_files import CHECKPOINT
from pt3_perception.io.ros.motion_buffer import MotionBuffer
from pt3_perception.io.state_codec import decode_state, encode_state
from pt3_perception.localization.maps.tiled_map import TiledMap
from pt3_perception.localization.registration.flat_matcher import FlatMatcher
from pt3_perception.localization.relocalization.map_index import MapIndex
from pt3_perception.replay import runner as replay

# Loaded or rebuilt when a run starts.
STATELESS_TYPES = (pt3.Segmenter, pt3.Detector, FlatMatcher, MapIndex, MotionBuffer)
# Computed on demand from the state, or kept by the recorder beside the snapshot.
DERIVED_ATTRIBUTES = {
    "Relocalizer": {"_is_search_stale"},  # read only while a search runs
    "Scan": {"valid"},
    "DownsampledScan": {"verification_points", "dominant_normal", "_sample_indices"},
    "FusedOdometry": {"_lock"},
    "SurfelMap": {"coarse", "surfels", "grid"},
    "Localizer": {"_tiled_online_map"},
    "Recorder": {"_files", "_file_sizes", "_checksums", "_bag", "_time_ns", "_pending_messages"},
    "ReplayRunner": {"_messages_by_thread"},
}


def flatten_object(value, path="", ancestors=()):
    """(path, type, value) for all that is reachable from `value`, without using `state_dict`."""
    if isinstance(value, STATELESS_TYPES) or any(value is ancestor for ancestor in ancestors):
        return
    if isinstance(value, TiledMap):
        children = {"preview_points": value.get_preview_points()}
    elif isinstance(value, dict):
        children = value
    elif isinstance(value, list | tuple | deque):
        children = dict(enumerate(value))
    elif type(value).__module__.startswith("pt3_perception"):
        derived = DERIVED_ATTRIBUTES.get(type(value).__name__, ())
        children = {
            name: child for name, child in sorted(vars(value).items()) if name not in derived
        }
    else:
        if isinstance(value, np.ndarray | np.generic | array):
            yield path, type(value), (np.asarray(value).dtype, np.shape(value), value.tobytes())
        elif not callable(value):
            yield path, type(value), value
        return
    yield path, type(value), len(children)
    for name, child in children.items():
        yield from flatten_object(child, f"{path}.{name}", (*ancestors, value))


def test_codec_keeps_types_and_values():
    state = {
        "numbers": [1, 2**70, 0.1, -np.inf, True, None, np.float64(0.1), np.float32(0.1)],
        "arrays": (np.eye(3, dtype="f4")[::2], np.empty((0, 3), int), array("f", [1.5])),
        "keys": {7: "seven", "7": (), "ndarray": {}},
    }
    assert list(flatten_object(decode_state(encode_state(state)))) == list(flatten_object(state))


@pytest.mark.parametrize("value", [object(), print, np.array([None]), {1}])
def test_codec_rejects_objects(value):
    with pytest.raises(TypeError, match="state"):
        encode_state({"value": value})


@pytest.mark.parametrize("scenario", ["mapping", "tracking", "ambiguous", "no localizer"])
def test_loaded_state_equals_the_original(run_pt3, tmp_path, frames, monkeypatch, scenario):
    """Fails for any attribute that changes between scans and is missing from a `state_dict`."""
    scans = [replace(f.scan, time=np.linspace(0, 1e-3, len(f.scan))) for f in frames[:4]]
    options = []
    if scenario in ("tracking", "ambiguous"):
        points = np.concatenate(
            [transform_points(frame.pose, frame.scan.xyz) for frame in frames[::5]]
        )
        copies = [points, points + np.array([0, 400, 0])][: 1 + (scenario == "ambiguous")]
        write_pcd(tmp_path / "map.pcd", np.concatenate(copies))
        options = ["--map", tmp_path / "map.pcd"]
    elif scenario == "no localizer":
        (tmp_path / "config.yaml").write_text("localizer: false")
        options = ["--config", tmp_path / "config.yaml"]
    states, run = [], replay.ReplayRunner.run

    def run_and_interrupt(runner, *arguments):
        if states:
            states.append(list(flatten_object(runner)))
        run(runner, *arguments)
        raise KeyboardInterrupt

    def capture_state(runner):
        states.append(list(flatten_object(runner)))
        return replay.Stateful.state_dict(runner)

    monkeypatch.setattr(replay, "CHECKPOINT_INTERVAL", len(scans))
    monkeypatch.setattr(replay.ReplayRunner, "run", run_and_interrupt)
    monkeypatch.setattr(replay.ReplayRunner, "state_dict", capture_state)
    bag = write_bag(tmp_path / "bag", scans)
    for _ in range(2):
        assert run_pt3("run", bag, "--out", tmp_path / "out", *options)[0] == 130
    original, loaded = states
    paths = " ".join(path for path, *_ in original)
    assert "_tracks.0." in paths
    assert ("_tracker.submap" in paths) == (scenario == "tracking")
    assert ("_candidates.1.1" in paths) == (scenario == "ambiguous")
    assert [a[0] for a, b in zip(original, loaded, strict=False) if a != b] == []
    assert len(original) == len(loaded)


class CreatesFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_checkpoint_with_a_pickle_is_rejected_without_unpickling(
    run_pt3, tmp_path, frames, monkeypatch
):
    def interrupt(*_):
        raise KeyboardInterrupt

    bag, out = write_bag(tmp_path / "bag", [frames[0].scan]), tmp_path / "out"
    with monkeypatch.context() as patch:
        patch.setattr(replay.ReplayRunner, "run", interrupt)
        assert run_pt3("run", bag, "--out", out)[0] == 130
    with ZipFile(out / CHECKPOINT) as archive:
        progress = archive.read("state.json")
    payload = CreatesFile(tmp_path / "unpickled")
    np.savez(pickled_array := BytesIO(), json=np.array([payload]))
    for name, content, message in (
        ("snapshot", pickle.dumps(payload), "version"),  # as release 0.1.0 stored it
        ("snapshot.npz", pickle.dumps(payload), "is damaged"),
        ("snapshot.npz", pickled_array.getvalue(), "is damaged"),
        ("snapshot.npz", encode_state({"_outputs": {}}), "is damaged"),
    ):
        with ZipFile(out / CHECKPOINT, "w") as archive:
            archive.writestr("state.json", progress)
            archive.writestr(name, content)
        status, output = run_pt3("run", bag, "--out", out)
        assert (status, payload.path.exists()) == (2, False)
        assert message in output
