"""`pt3 export`."""

from __future__ import annotations

import shlex
from collections import deque
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from pt3_perception.cli.terminal import PositiveInt, reserve_outputs, show_progress
from pt3_perception.core.errors import InputError

Format = Literal["rerun", "semantickitti", "pcd", "kitti", "labelcloud", "labelcloud-segmentation"]


def export(
    run: Path,
    /,
    *,
    out: Path,
    format_name: Annotated[Format, Parameter(name="--format")] = "rerun",
    scans: Annotated[tuple[int, ...], Parameter(consume_multiple=True, show_default=False)] = (),
    every: PositiveInt = 1,
) -> None:
    """Write a run as a recording for Rerun, or as pre-labels to correct in a labeling tool.

    Args:
        run: An output directory of `pt3 run`.
        out: A new .rrd file for Rerun, and otherwise a new directory.
        format_name: Boxes are in kitti and labelcloud; point labels in the other pre-labels.
        scans: For pre-labels: the indices of the scans to write, from 0; all by default.
        every: For pre-labels: write one scan in this many.
    """
    from pt3_perception.io.results.run_files import read_summary

    if "scans" not in (summary := read_summary(run)):
        raise InputError(f"{run} holds the runs of several bags: export one bag's subdirectory")
    if format_name != "rerun":
        _export_prelabels(run, format_name, _select_scans(scans, every, summary["scans"]), out)
    elif scans or every > 1:
        raise InputError("--scans and --every are for pre-labels: give their --format")
    else:
        _export_recording(run, summary["scans"], out)


def _select_scans(indices: tuple[int, ...], every: int, scan_count: int) -> set[int]:
    for index in indices:
        if not 0 <= index < scan_count:
            raise InputError(f"--scans must be from 0 to {scan_count - 1}, got {index}")
    return set((sorted(indices) or range(scan_count))[::every])


def _export_prelabels(run: Path, format_name: str, scan_indices: set[int], out: Path) -> None:
    from pt3_perception.io.results.prelabel_export import export_prelabels

    results = export_prelabels(run, format_name, scan_indices, out)
    written_count = sum(show_progress(results, len(scan_indices), "scans"))
    if skipped_count := len(scan_indices) - written_count:
        print(f"Skipped {skipped_count} scans that have no results.")
    print(f"Wrote {written_count} model-labelled scans to {out}. Correct them before training.")


def _export_recording(run: Path, scan_count: int, out: Path) -> None:
    if out.suffix != ".rrd":
        raise InputError(f"--out must end in .rrd, got {out}; pre-labels need a --format")
    if not find_spec("rerun"):
        raise InputError("pt3 export needs this package's extra `rerun`")
    reserve_outputs(out)
    from pt3_perception.replay.rerun_export import export_run

    deque(show_progress(export_run(run, out), scan_count, "scans"), 0)
    print(f"Open it with: rerun {shlex.quote(str(out))}")
