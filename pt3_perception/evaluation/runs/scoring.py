"""`pt3 eval` on a run: pairs its scans with the truth, scores them and samples a report."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from pt3_perception.core.errors import InputError
from pt3_perception.core.results import Scores
from pt3_perception.evaluation.metrics.boxes import MATCHING
from pt3_perception.evaluation.runs.pairing import ScanSequence, merge_records, pair_source
from pt3_perception.evaluation.runs.sources import open_source
from pt3_perception.evaluation.runs.summary import UNRANKED_MEASURES, make_pairing_table
from pt3_perception.evaluation.runs.truth_inputs import require_independent_truth
from pt3_perception.evaluation.scorer import OutputType, Scorer
from pt3_perception.io.results import run_files
from pt3_perception.io.results.scan_record import ScanRecord
from pt3_perception.report.frames import BoxMatches, ReferenceOverlay
from pt3_perception.report.sampler import ReportSampler

_STAGE_OUTPUTS: dict[str, OutputType] = {
    "segmenter": "labels",
    "detector": "boxes",
    "localizer": "poses",
}


class ScoredRun(NamedTuple):
    scores: Scores
    sampler: ReportSampler
    scorer: Scorer


def validate_truth_sources(truth: Sequence[str], bag: Path, label_set: str | None) -> None:
    """Open each source in `truth`, so that a mistyped name fails before a long run."""
    with ExitStack() as stack:
        for name in truth:
            open_source(name, bag, "", label_set, stack)


def score_run(run_directory: Path, truth: Sequence[str], label_set: str | None) -> ScoredRun:
    summary = run_files.read_summary(run_directory)
    require_independent_truth(summary, truth)
    stamps, frame = run_files.read_stamps(run_directory)
    outputs = {output for stage, output in _STAGE_OUTPUTS.items() if stage in summary["stages"]}
    if not summary["clouds"]:
        outputs.discard("labels")
    scans = ScanSequence(
        Path(summary["path"]), frame, stamps, run_files.has_invented_stamps(run_directory)
    )
    records = run_files.read_run(run_directory, with_masks=True)
    try:
        return score_records(records, scans, outputs, truth, label_set)
    except InputError as error:
        if not summary["stopped"]:
            raise
        raise InputError(f"{error}. The run is unfinished: repeat its `pt3 run`") from error


def score_records(
    records: Iterable[ScanRecord],
    scans: ScanSequence,
    outputs: Collection[OutputType],
    truth: Sequence[str],
    label_set: str | None,
) -> ScoredRun:
    """Score the `outputs` in `records`, one per scan of `scans`, against the `truth` sources."""
    scorer, sampler = Scorer(outputs), ReportSampler(UNRANKED_MEASURES)
    with ExitStack() as stack:
        sources = {
            name: pair_source(open_source(name, scans.bag, scans.frame, label_set, stack), scans)
            for name in truth
        }
        for record in records:
            true_records = [next(source.records, None) for source in sources.values()]
            true_record = merge_records(record.stamp_ns, true_records)
            errors, matches = scorer.add(record, true_record), BoxMatches()
            if "boxes" in outputs and true_record.boxes is not None:
                matches = scorer.box_scorer.find_matches(
                    record.boxes or [], errors.true_boxes, true_record.boxed_area
                )
            overlay = ReferenceOverlay(errors.is_mislabeled, errors.true_boxes, matches)
            sampler.add(record, errors.measures | record.measures, overlay)
    scorer.box_scorer.require_known_class()
    scores = scorer.compute_scores()
    if truth and not scores:
        raise InputError(
            f"--truth has no {' or '.join(sorted(outputs))} for these scans. Check its stamps; "
            f"a box needs {MATCHING.min_point_count} points, and labels need a run with its clouds"
        )
    for name, source in sources.items():
        scores |= make_pairing_table(name, source)
    return ScoredRun(scores, sampler, scorer)
