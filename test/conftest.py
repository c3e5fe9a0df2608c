import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import settings
from platformdirs import user_cache_path

import pt3_perception as pt3
from pt3_perception.cli.main import main
from pt3_perception.models.weights.hub import DINOV2, fetch_image_model_file
from pt3_perception.simulation.drive import simulate_drive
from pt3_perception.simulation.sensor import Sensor

SHARED_DIRECTORY = Path(__file__).parents[2] / "shared"

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
os.environ |= {
    "ROS_AUTOMATIC_DISCOVERY_RANGE": "LOCALHOST",
    "ROS_DOMAIN_ID": str(20 + os.getpid() % 80),
    "ROS_PYTHON_CHECK_FIELDS": "1",
}
os.environ.setdefault("HF_HOME", str(user_cache_path("huggingface")))  # downloads are kept
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def large_tiles(monkeypatch):
    """Use fewer, larger tiles: the Triton interpreter's time per tile is nearly constant."""
    if not torch.cuda.is_available():
        monkeypatch.setattr("pt3_perception.ops.gpu.launch.TILE_ROWS", 256)


@pytest.fixture(scope="session")
def shared_directory():
    if not SHARED_DIRECTORY.is_dir():
        pytest.skip("the real data and the specifications (../shared) are not here")
    return SHARED_DIRECTORY


@pytest.fixture(scope="session")
def repository_root():
    return Path(__file__).parents[1]


@pytest.fixture(scope="session")
def hub():
    """Skip the test if the model hub is unreachable."""
    try:
        fetch_image_model_file(DINOV2, "config.json")
    except pt3.InputError:
        pytest.skip("the model hub cannot be reached")


@pytest.fixture(scope="session")
def real_data_directory(shared_directory, tmp_path_factory):
    """The real recordings, unpacked once per session unless `PT3_DATA` is their directory."""
    if unpacked_directory := os.environ.get("PT3_DATA"):
        return Path(unpacked_directory)
    directory = tmp_path_factory.mktemp("real")
    subprocess.run([sys.executable, shared_directory / "data/unpack.py", directory], check=True)
    return directory


@pytest.fixture(scope="session")
def frames():
    """A short simulated drive with a 32-beam sensor."""
    return list(
        simulate_drive(20, seed=7, sensor=Sensor(beams=32, columns=1200, lowest=-20, highest=6))
    )


@pytest.fixture(scope="session")
def segmenter():
    return pt3.Segmenter.load(device="cpu")


@pytest.fixture(scope="session")
def detector():
    return pt3.Detector.load(device="cpu")


@pytest.fixture
def run_pt3(capsys):
    """A function that runs `pt3` in this process, and returns its exit status and output."""

    def run(*arguments):
        status = 0
        try:
            main(list(map(str, arguments)))
        except SystemExit as system_exit:
            status = system_exit.code
        captured = capsys.readouterr()
        return status, captured.out + captured.err

    return run


@pytest.fixture
def run_eval(run_pt3, tmp_path_factory):
    """A function that runs `pt3 eval`, and returns the scores that it wrote."""

    def run(*arguments):
        scores_path = tmp_path_factory.mktemp("scores") / "scores.json"
        status, output = run_pt3("eval", *arguments, "--out", scores_path)
        assert status == 0, output
        return json.loads(scores_path.read_text())

    return run


def pytest_collection_modifyitems(items):
    """Start with the slowest files, so that no worker is left alone with one at the end."""
    slowest = (
        *("test_real_data.py", "test_replay.py", "test_checkpoints.py", "test_backends.py"),
        *("test_localizer.py", "test_graph_engine.py", "test_training.py", "test_shipping.py"),
        *("test_bench.py", "test_fine_tuning.py", "test_objects.py"),
    )
    items.sort(key=lambda item: item.path.name not in slowest)
