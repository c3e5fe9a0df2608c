"""The product as it reaches a user: its manual, its wheel, and what earlier releases stored."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pytest
from support import BASE_FROM_LIDAR, make_tf_link, write_bag, write_ideal_outputs

import pt3_perception as pt3
from pt3_perception.cli.main import app
from pt3_perception.io.bags.writer import BagWriter
from pt3_perception.io.clouds.cloud import Cloud
from pt3_perception.io.clouds.files import write_pcd
from pt3_perception.io.config import read_config
from pt3_perception.io.ros import topics
from pt3_perception.models.weights.file import SHIPPED_DIRECTORY, load_weights
from pt3_perception.models.weights.metadata import ModelMetadata
from pt3_perception.simulation.drive import simulate_drive
from pt3_perception.simulation.export import write_drive
from pt3_perception.simulation.sensor import Sensor

ROOT, FORMATS_DIRECTORY = Path(__file__).parents[1], Path(__file__).with_name("formats")
MANUAL_PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
ALL_PAGES = [*MANUAL_PAGES, *ROOT.glob("C*.md"), *SHIPPED_DIRECTORY.glob("*.md")]
FAST_OPTIONS = {
    "train": {"--steps": "1", "--batch": "1"},
    "simulate": {"--scans": "2", "--streets": "1", "--objects": "30"},
}


def read_code_blocks(page):
    return re.findall(r"```(sh|python)\n(.*?)```", page.read_text(), re.DOTALL)


def parse_pt3_commands(block):
    lines = (shlex.split(line, comments=True) for line in block.replace("\\\n", " ").splitlines())
    tokenized = ((words, [Path(word).name for word in words]) for words in lines)
    return [words[names.index("pt3") + 1 :] for words, names in tokenized if "pt3" in names]


def apply_fast_options(words):
    options = FAST_OPTIONS.get(words[0], {})
    words = [
        options.get(previous, word) for previous, word in zip(["", *words], words, strict=False)
    ]
    default_option = next(iter(options.items()), ())
    return words + list(default_option) * (bool(default_option) and default_option[0] not in words)


@pytest.fixture(scope="module")
def examples_directory(tmp_path_factory):
    """The files that the manual's commands name."""
    directory, sensor = tmp_path_factory.mktemp("examples"), Sensor(beams=24, columns=600)
    frames = list(simulate_drive(4, 7, sensor))
    list(write_drive(directory / "my_drive", frames, sensor))
    for name in ("my_bag", "new_wing_bag"):
        (directory / name).symlink_to(directory / "my_drive/drive.bag2")
    shutil.copy(directory / "my_drive/poses.tum", directory / "truth.tum")
    shutil.copy(directory / "my_drive/boxes.jsonl", directory / "truth.jsonl")
    (directory / "new.yaml").write_text("detector: {max_unseen: 2.0}")
    for name in ("my_scans", "fleet"):
        (directory / name).mkdir()
    write_bag(directory / "fleet/monday", [frames[0].scan])
    for name, frame in zip(("a", "b"), frames, strict=False):
        write_pcd(directory / f"{name}.pcd", frame.scan.xyz)
    rows = np.column_stack([frames[0].scan.xyz, frames[0].labels])
    np.savetxt(directory / "my_scans/0.csv", rows, "%.3f", ",", header="x,y,z,label")
    write_pcd(directory / "car.pcd", np.random.default_rng(0).uniform(0, (4, 2, 1.5), (99, 3)))
    with closing(BagWriter(directory / "recorded_bag")) as bag:
        bag.write(
            topics.TF_STATIC,
            0,
            {"transforms": [make_tf_link(0, "base_link", "lidar", BASE_FROM_LIDAR)]},
        )
        for frame in frames:
            bag.write(topics.INPUT, frame.scan.stamp_ns, Cloud.from_scan(frame.scan).to_message())
            for namespace in ("/truth", "/theirs"):
                write_ideal_outputs(bag, namespace, frame, 0)
    return directory


@pytest.mark.parametrize("page", MANUAL_PAGES, ids=lambda page: page.name)
def test_manual_examples_run(page, examples_directory, run_pt3, tmp_path, monkeypatch, request):
    if "rangevit" in str(read_code_blocks(page)):
        request.getfixturevalue("hub")
    for example in examples_directory.iterdir():
        (tmp_path / example.name).symlink_to(example)
    monkeypatch.chdir(tmp_path)
    source, target = (next(pt3.read_scans(name)) for name in ("a.pcd", "b.pcd"))
    variables = {
        "pt3": pt3,
        "xyz": source.xyz,
        "scan": source,
        "source": source,
        "target": target,
        "pose": np.eye(4),
        "map_from_scan": np.eye(4),
    }
    if page.name != "maps.md":  # that page builds it
        shutil.copy("a.pcd", "map.pcd")
    shutil.copy("a.pcd", "garage.pcd")
    if page.name == "evaluation.md":
        Path("runs/mine").mkdir(parents=True)
        shutil.copy(SHIPPED_DIRECTORY / "segmenter.safetensors", "runs/mine/weights.safetensors")
    for language, block in read_code_blocks(page):
        if language == "python" and ".pth" not in block:  # the authors' files are not available
            exec(block, variables)
        for words in parse_pt3_commands(block) if language == "sh" else ():
            if words[0] == "bench":
                app.parse_args(words, exit_on_error=False)
                continue
            words, redirect_path = (words[:-2], words[-1]) if ">" in words else (words, None)
            status, output = run_pt3(*apply_fast_options(words))
            assert status == 0, (words, output)
            if redirect_path:
                Path(redirect_path).write_text(output)


@pytest.mark.parametrize("page", ALL_PAGES, ids=lambda page: page.name)
def test_links_resolve_and_commands_parse(page):
    for target in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text()):
        name, _, anchor = target.partition("#")
        path = page.parent / name if name else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings
            ], target
    for words in (
        words
        for language, block in read_code_blocks(page)
        if language == "sh"
        for words in parse_pt3_commands(block)
    ):
        app.parse_args(words[:-2] if ">" in words else words, exit_on_error=False)


def test_wheel_runs_demo_and_node_outside_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(
        ROOT, source, ignore=shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build")
    )
    pip = sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--no-build-isolation"
    subprocess.run([*pip, "--wheel-dir", tmp_path, source], check=True)
    with ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
        wheel_files = set(wheel.namelist())
    expected = {
        str(p.relative_to(source)) for p in (source / "pt3_perception").rglob("*") if p.is_file()
    }
    assert expected <= wheel_files
    assert all(
        any(name.endswith(suffix) for name in wheel_files)
        for suffix in ("demo.launch.py", "perception.rviz", "/LICENSE")
    )
    for cache in (ROOT / "pt3_perception").rglob("__pycache__"):  # avoids recompiling kernels
        shutil.copytree(cache, site / cache.relative_to(ROOT))
    for path in expected:
        shutil.copystat(ROOT / path, site / path)
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}, "text": True}
    import_path = subprocess.check_output(
        [sys.executable, "-c", "import pt3_perception as p; print(p.__file__)"], **options
    )
    assert import_path.startswith(str(site))
    demo_output = subprocess.check_output(
        [sys.executable, "-m", "pt3_perception", "demo", "--scans", "2"], **options
    )
    assert "2 of 2 scans used" in demo_output
    pytest.importorskip("rclpy", reason="the demo passed, but the node needs rclpy")
    node_script = "from pt3_perception.nodes.main import detector; detector()"
    with subprocess.Popen(
        [sys.executable, "-c", node_script], stderr=subprocess.PIPE, **options
    ) as node:
        is_ready = any("ready" in line for line in node.stderr)
        node.terminate()
    assert is_ready


@pytest.mark.parametrize(
    "path", sorted(FORMATS_DIRECTORY.glob("weights-*/*")), ids=lambda path: path.stem
)
def test_stored_weights_load(path):
    metadata, model = load_weights(path, ModelMetadata)
    total = sum(float(weight.double().abs().sum()) for weight in model.state_dict().values())
    assert metadata.architecture == path.stem
    assert total == pytest.approx(
        json.loads((FORMATS_DIRECTORY / "expected.json").read_text())[path.stem]
    )


def test_stored_map_config_and_cache_load(tmp_path, monkeypatch):
    assert read_config(FORMATS_DIRECTORY / "config-1.yaml").detector.min_score == 0.4
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    scan, path = (
        next(simulate_drive(1, 7, Sensor(beams=32, columns=900))).scan,
        FORMATS_DIRECTORY / "map-1.pcd",
    )
    assert path.read_bytes().startswith(b"# pt3_perception map, format 1\n")
    expected = pt3.Localizer.load(path)(scan).transform
    np.testing.assert_allclose(expected, np.eye(4), atol=0.05)
    (cache,) = tmp_path.rglob("*.npz")
    shutil.copy(
        FORMATS_DIRECTORY / "cache-1.npz", cache
    )  # it belongs to another map file, so it is rebuilt
    np.testing.assert_allclose(pt3.Localizer.load(path)(scan).transform, expected)


def test_stored_results_load_and_newer_format_is_rejected(run_pt3, run_eval, tmp_path):
    run = FORMATS_DIRECTORY / "results-1"
    actual = run_eval(run, "--truth", run / "poses.tum", f"{run}/result:/segmenter/points")
    assert (actual["labels"]["mIoU"], actual["poses"]["compared"]) == (100, 2)
    assert run_pt3("compare", run, run)[0] == 0
    (tmp_path / "summary.json").write_text('{"format": 999}')
    assert "upgrade pt3" in run_pt3("eval", tmp_path)[1]
