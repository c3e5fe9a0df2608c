"""`pt3 demo`."""

from __future__ import annotations

from datetime import datetime
from functools import partial
from pathlib import Path

from pt3_perception.cli.run import print_summary
from pt3_perception.cli.terminal import NonNegativeInt, PositiveInt, show_progress


def demo(*, out: Path | None = None, scans: PositiveInt = 60, seed: NonNegativeInt = 0) -> None:
    """Run the whole pipeline on a simulated drive, and write a report.

    Args:
        out: The output directory. By default a new one under runs/.
        scans: The number of scans to simulate.
        seed: The random seed that generates the street.
    """
    from pt3_perception.core.settings.pipeline import PipelineSettings
    from pt3_perception.io.recording import Recording
    from pt3_perception.replay.run import replay
    from pt3_perception.replay.run_config import RunConfig
    from pt3_perception.simulation.drive import simulate_drive

    out = out or Path("runs") / f"demo-{datetime.now().astimezone():%Y%m%d-%H%M%S}"
    topic = f"{scans} of {seed}"  # part of the run's identity, so only the same drive is resumed
    config = RunConfig(Path("a simulated drive"), out, PipelineSettings(), topic=topic)
    recording = Recording.from_scans((frame.scan for frame in simulate_drive(scans, seed)), scans)
    print_summary(replay(config, partial(show_progress, description="scans"), recording), out)
