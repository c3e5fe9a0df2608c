"""`make gpu`: every GPU test, a short training of both networks, and then the benchmarks.

Arguments go to `pt3 bench` as its input. Tests and training run at once, since compiling kernels
takes most of their time. The benchmarks have the machine to themselves, and run after a failure
too, since a GPU may not be at hand again.
"""

import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

PT3 = (sys.executable, "-m", "pt3_perception")
TEST_ARGUMENTS = (
    *("test/ops", "test/models/test_checkpoints.py"),
    *("-k", "not spconv and not test_cpu_ and not [cpu] and not [torch]"),
)
TRAINING_ARGUMENTS = ("--device", "cuda", "--mixed-precision", "--batch", "8", "--steps", "60")


def run_tests_and_training(directory: Path) -> list[int]:
    """The exit status of each process."""
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    worker_count = str(min(max((os.cpu_count() or 1) - 4, 1), 8))
    commands = [[sys.executable, "-m", "pytest", "-q", "-n", worker_count, *TEST_ARGUMENTS]]
    subprocess.run([*PT3, "simulate", "--streets", "2", "--out", directory], check=True)
    index = str(directory / "index/simulated.jsonl")
    for network in ("segmenter", "detector"):
        options = *TRAINING_ARGUMENTS, "--workers", "2", "--out", str(directory / network)
        commands.append([*PT3, "train", network, index, *options])
    processes = [subprocess.Popen(command, env=environment) for command in commands]
    return [process.wait() for process in processes]


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} finds no GPU; `make test` runs without one")
    with TemporaryDirectory() as directory:
        statuses = run_tests_and_training(Path(directory))
    for options in (("--paper",), ("--of", "optional")):
        statuses.append(
            subprocess.call([*PT3, "bench", *sys.argv[1:], "--device", "cuda", *options])
        )
    sys.exit(f"exit statuses: {statuses}" if any(statuses) else 0)


if __name__ == "__main__":
    main()
