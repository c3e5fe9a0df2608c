"""`pt3 register`."""

from __future__ import annotations

import sys
from pathlib import Path

from pt3_perception.cli.terminal import reserve_outputs
from pt3_perception.core.errors import InputError


def register(
    source: Path, target: Path, /, *, draw: Path | None = None, weights: str = "default"
) -> None:
    """Print the 4x4 transform from one scan to another, or exit 1 if none can be verified.

    Args:
        source: A cloud file.
        target: A cloud file that overlaps `source`.
        draw: A new SVG file for a bird's-eye view of both scans, under the best transform.
        weights: A file from `pt3 train registrar`.
    """
    from pt3_perception.io.clouds.files import READERS, read_cloud
    from pt3_perception.io.recording import read_scans

    # The transform is between the files' coordinates, even if a header holds the sensor's pose.
    scans = [
        read_cloud(path).scan if path.suffix.lower() in READERS else next(read_scans(path))
        for path in (source, target)
    ]
    if draw:
        if draw.suffix.lower() != ".svg":
            raise InputError(f"--draw must end in .svg, got {draw}")
        reserve_outputs(draw)
    from pt3_perception.localization.registration.registrar import Registrar
    from pt3_perception.report.overlay import write_overlay

    fit = Registrar.load(weights)(*scans)
    if draw:
        write_overlay(draw, scans[0], scans[1], fit.transform)
    if fit.ok:
        print("\n".join(" ".join(f"{value:11.6f}" for value in row) for row in fit.transform))
    print(
        f"{fit.overlap:.0%} of the source's structure lies on the target.\n"
        f"{fit.conflict:.0%} of one scan's structure lies in the other's free space.\n"
        f"{fit.inliers} of FLAT's matches agree.",
        file=sys.stderr,
    )
    if not fit.ok:
        sys.exit(f"pt3: no transform can be verified: {fit.reason}")
