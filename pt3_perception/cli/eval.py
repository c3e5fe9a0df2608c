"""`pt3 eval`."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from pt3_perception.cli.terminal import (
    StringTuple,
    reserve_outputs,
    save_json,
    show_progress,
)
from pt3_perception.core.errors import InputError

if TYPE_CHECKING:
    from pt3_perception.core.results import Scores
    from pt3_perception.evaluation.network_selection import NetworkSelection
    from pt3_perception.io.datasets.index import DatasetSample
    from pt3_perception.report.content import Report

_UNFINISHED_TABLE = "unfinished run"


def evaluate(
    *inputs: Path,
    truth: StringTuple = (),
    system: StringTuple = (),
    label_set: str | None = None,
    topic: str | None = None,
    of: Literal["classifier", "parts", "normals", "shapes"] | None = None,
    weights: str | None = None,
    against: str | None = None,
    config: Path | None = None,
    namespace: str | None = None,
    place: StringTuple = (),
    stress: bool = False,
    out: Path | None = None,
    report: Path | None = None,
) -> None:
    """Score a run, a system's recorded topics, or the networks on labeled data.

    Exits 1 if the run is unfinished, since its scores cover only a part of its input.

    Args:
        inputs: A directory from `pt3 run`; a bag with a system's outputs; or datasets.
        truth: For a run or a bag: trajectories, boxes.jsonl, datasets, /topics or BAG:/topics.
        system: For a bag: the topics to score. By default, those of our nodes.
        label_set: What label ids mean where the data does not define them, such as semantickitti.
        topic: For a bag: the scans that the system was given, if it has several such topics.
        of: For datasets: a network for single objects, in place of the segmenter and detector.
        weights: For datasets: the weights to score, such as a file from `pt3 train`.
        against: For datasets: other weights, or a config, to compare with on the same scans.
        config: For datasets: a parameter file, which may name other weights.
        namespace: The ROS namespace whose sections of --config apply.
        place: For datasets: score only these places, or a split of nuScenes such as val.
        stress: For datasets: also score the loss under another mounting, intensity or beam count.
        out: A new JSON file for the scores.
        report: For a run or a bag: a new HTML file.
    """
    from pt3_perception.cli.tables import print_report, print_tables
    from pt3_perception.evaluation.reporting.score_tables import make_score_tables
    from pt3_perception.io.results.run_files import is_run
    from pt3_perception.report.page import write_report

    reserve_outputs(out, report)
    path, content = inputs[0] if len(inputs) == 1 else None, None
    if path and (is_run(path) or truth or system or _has_output_topics(path)):
        if of or config or place or stress or weights or against:
            raise InputError(
                "--of, --weights, --against, --config, --place and --stress are for datasets"
            )
        scores, content = (
            _score_run(path, truth, label_set)
            if is_run(path)
            else _score_bag(path, system, truth, topic, label_set)
        )
        if report:
            write_report(content, report)
    elif truth or system or report:
        raise InputError("--truth, --system and --report are for one run's directory, or one bag")
    elif of:
        if against or config or stress:
            raise InputError("--against, --config and --stress cannot be combined with --of")
        scores = _score_objects(inputs, of, weights or "default", place)
    else:
        from pt3_perception.evaluation.network_selection import NetworkSelection
        from pt3_perception.evaluation.reporting.dataset_report import make_dataset_report

        selection = NetworkSelection(config, namespace, weights, against)
        scores = _score_networks(inputs, selection, label_set, place, topic, stress=stress)
        content = make_dataset_report(scores)
    if content:
        print_report(content, with_details=True)
    else:
        print_tables(make_score_tables(scores))
    save_json(out, scores)
    if _UNFINISHED_TABLE in scores:
        sys.exit(1)


def _has_output_topics(path: Path) -> bool:
    from pt3_perception.io.bags.reader import is_bag, open_bag
    from pt3_perception.io.results.recorded_topics import find_output_topics

    if not is_bag(path):
        return False
    with open_bag(path) as bag:
        return bool(find_output_topics(bag))


def _score_run(
    directory: Path, truth: Sequence[str], label_set: str | None
) -> tuple[Scores, Report]:
    from pt3_perception.evaluation.reporting.fleet_report import make_fleet_report
    from pt3_perception.evaluation.reporting.run_report import make_run_report
    from pt3_perception.evaluation.runs import scoring
    from pt3_perception.evaluation.runs.summary import make_fleet_row
    from pt3_perception.io.results.run_files import read_summary

    summary = read_summary(directory)
    if "bags" not in summary:
        summary["scores"], sampler, _ = scoring.score_run(directory, truth, label_set)
        scores = {"with no truth": summary["checks"], **summary["scores"]}
        if summary["stopped"]:
            scores = {_UNFINISHED_TABLE: {"scans": summary["scans"]}} | scores
        return scores, make_run_report(summary, truth, sampler, directory)
    for name, bag in show_progress(summary["bags"].items(), len(summary["bags"]), "bags"):
        if truth and not bag["error"]:
            scores = scoring.score_run(directory / name, truth, label_set).scores
            bag["figures"] = make_fleet_row(read_summary(directory / name) | {"scores": scores})
    content = make_fleet_report(summary, directory, truth, has_links=False)
    scores = {name: bag["figures"] for name, bag in summary["bags"].items() if bag["figures"]}
    if failed_count := sum(bool(bag["error"]) for bag in summary["bags"].values()):
        scores = {_UNFINISHED_TABLE: {"bags with no scores": failed_count}} | scores
    return scores, content


def _score_bag(
    bag: Path, system: Sequence[str], truth: Sequence[str], topic: str | None, label_set: str | None
) -> tuple[Scores, Report]:
    from pt3_perception.evaluation.reporting.run_report import make_run_report
    from pt3_perception.evaluation.runs.recorded_outputs import score_recorded_outputs

    summary, sampler = score_recorded_outputs(bag, system, truth, topic, label_set)
    rows = {
        "with no truth": summary["checks"],
        "scans dropped": summary["problems"],
        **summary["scores"],
    }
    scores = {title: row for title, row in rows.items() if row}
    return scores, make_run_report(summary, truth, sampler)


def _filter_by_place(samples: list[DatasetSample], places: Sequence[str]) -> list[DatasetSample]:
    for place in places:
        if not any(sample.is_from([place]) for sample in samples):
            raise InputError(f"no scan has place={place!r}")
    return [sample for sample in samples if not places or sample.is_from(places)]


def _score_networks(
    paths: Sequence[Path],
    selection: NetworkSelection,
    label_set: str | None,
    places: Sequence[str],
    topic: str | None,
    *,
    stress: bool,
) -> Scores:
    from pt3_perception.evaluation.networks import score_networks
    from pt3_perception.io.datasets.layouts import open_datasets

    with open_datasets(paths, topic=topic) as all_samples:
        samples = _filter_by_place(all_samples, places)
        networks, baseline = selection.load_networks(samples, label_set)
        return score_networks(
            show_progress(samples, len(samples), "scans"), networks, baseline, stress=stress
        )


def _score_objects(
    paths: Sequence[Path], network: str, weights: str, places: Sequence[str]
) -> Scores:
    from itertools import chain

    from pt3_perception.evaluation import objects, shapes
    from pt3_perception.io.datasets.layouts import open_objects
    from pt3_perception.io.datasets.objects import resolve_object_directory
    from pt3_perception.single_object.object_extraction import extract_shapes
    from pt3_perception.single_object.object_networks import (
        Classifier,
        NormalEstimator,
        PartSegmenter,
    )
    from pt3_perception.single_object.shape_model import ShapeModel, voxelize_geometry

    paths = [resolve_object_directory(path, network) for path in paths]
    object_samples, all_samples = open_objects(paths, "test")
    samples = _filter_by_place(all_samples, places)
    objects_with_progress = show_progress(object_samples, len(object_samples), "objects")
    if network == "classifier":
        groups = {
            dataset: objects.extract_objects(
                [sample for sample in samples if sample.dataset == dataset]
            )
            for dataset in sorted({sample.dataset for sample in samples})
        }
        return objects.score_classifier(
            Classifier.load(weights), {"folders": objects_with_progress, **groups}
        )
    if network == "parts":
        return objects.score_parts(PartSegmenter.load(weights), objects_with_progress)
    if network == "normals":
        return objects.score_normals(NormalEstimator.load(weights), objects_with_progress)
    model = ShapeModel.load(weights)
    object_shapes = (
        (sample.class_name, voxelize_geometry(sample.read(), model.side))
        for sample in objects_with_progress
    )
    return shapes.score_shapes(
        model,
        chain(
            object_shapes,
            *(extract_shapes(sample, model.side) for sample in samples if sample.boxes),
        ),
    )
