"""Verdicts and tables, as the terminal prints them."""

import errno
import json
import os
import pty
import sys

import numpy as np
import pytest
from synthetic_runs import make_box, make_records, write_run, write_true_boxes

from pt3_perception.cli.tables import print_report, print_tables
from pt3_perception.cli.terminal import escape_output
from pt3_perception.core.error_text import describe_error
from pt3_perception.core.settings.pipeline import PipelineSettings
from pt3_perception.evaluation.metrics.definitions import ATE
from pt3_perception.evaluation.reporting.dataset_report import make_dataset_report
from pt3_perception.evaluation.reporting.measures import rate_figures
from pt3_perception.evaluation.reporting.score_tables import make_score_tables
from pt3_perception.report.content import Report, Verdict


def find_row(output, name):
    """The cells after `name`, in the table row that starts with it."""
    (line,) = (line for line in output.splitlines() if line.startswith(f"  {name}  "))
    return [cell.strip() for cell in line.split("  ") if cell.strip()][1:]


def make_setup(**detector):
    """The entries of `summary.json` that say how a run was made."""
    settings = PipelineSettings().model_dump(mode="json")
    settings["detector"] |= detector
    return {"path": "bag", "settings": {"settings": settings}}


@pytest.fixture
def truth(tmp_path):
    return "--truth", write_true_boxes(tmp_path / "truth.jsonl", make_records(10))


def test_verdict_is_first_and_names_poor_scores(run_pt3, tmp_path, truth):
    good_run = write_run(tmp_path / "good", make_records(10))
    assert run_pt3("eval", good_run, *truth)[1].startswith("OK: No faults were found, and")
    assert "accuracy is not measured" in run_pt3("eval", good_run)[1].splitlines()[0]
    for record in (records := make_records(10))[2:]:
        record.boxes[0] = make_box(20, 20, "truck", track=5)
    status, output = run_pt3("eval", write_run(tmp_path / "poor", records), *truth)
    assert (status, output.splitlines()[0]) == (0, "FAULT: poor car AP and 2 more.")
    assert find_row(output, "car AP") == ["0.200", "of 1", "poor", "0.7 or more"]
    assert "False boxes of the class truck, which the truth has none of: 8." in output
    assert "\x1b" not in output


def test_truncated_bag_is_a_fault_of_its_run_and_of_its_fleet(run_pt3, tmp_path):
    problem = "a.mcap was cut short"
    values = {"input_problems": [problem], "problems": {problem: 1}}
    output = run_pt3("eval", write_run(tmp_path / "cut", make_records(), **values))[1]
    assert output.startswith(f"FAULT: the recording is incomplete.\n  FAULT  {problem}.\n  NOTE")
    write_run(tmp_path / "a_whole", make_records())
    bag = {"error": None, "workers_died": 0, "figures": {"scans": 6}}
    summary = {"format": 1, "input": "fleet", "bags": {"a_whole": bag, "cut": bag}}
    (tmp_path / "summary.json").write_text(json.dumps(summary))
    output = run_pt3("eval", tmp_path, "--report", tmp_path / "fleet.html")[1]
    assert output.startswith("FAULT: 2 of 2 bags finished, 1 of them with faults.")
    assert [find_row(output, name)[0] for name in ("cut", "a_whole")] == ["FAULT", "OK"]
    assert "cut: the recording is incomplete." in (tmp_path / "fleet.html").read_text()


@pytest.mark.parametrize(
    ("problem", "expected"),
    [
        ("dead_reckoning: the scan is off the map", "the localizer is dead reckoning"),
        ("7.pcd: it has no points; check the driver", "it has no points"),
    ],
)
def test_headline_abbreviates_a_problem(run_pt3, tmp_path, problem, expected):
    (records := make_records())[2].problems = [problem]
    output = run_pt3("eval", write_run(tmp_path / "run", records))[1]
    assert output.startswith(f"WARNING: {expected}.\n  WARNING  In 1 of 6 scans: {problem}.")


def test_file_that_is_no_bag_is_named_as_such(run_pt3, tmp_path):
    (tmp_path / "a.mcap").write_text("junk")
    status, output = run_pt3("run", tmp_path / "a.mcap", "--out", tmp_path / "out")
    assert (status, "is not a bag. Copy it again" in output) == (2, True)


def test_dataset_verdict_names_poor_scores_and_judges_changes():
    change = {"baseline": 0.5, "new": 0.3, "change": -0.2, "from": -0.3}
    verdict = make_dataset_report(
        {
            "labels: site": {"mIoU": 70.0},
            "car: road": {"AP": 0.3, "targets": 50},
            "change in car AP: road": change | {"to": -0.1},
            "change in van AP: road": change | {"to": 0.1},
        }
    ).verdict
    assert verdict[:2] == ("bad", "the scores are good on 1 of 2 datasets.")
    assert [finding.text for finding in verdict.findings] == [
        "road, against the baseline: car AP -0.200, worse; van AP -0.200, within noise.",
        "road: poor car AP, 0.300 of 1.",
    ]


def test_drift_is_rated_by_path_length_only_without_a_map():
    levels = [
        rate_figures({ATE.key: 2.0}, {"metres": length, "settings": {"map_path": path}})[0].level
        for length, path in ((50, None), (5000, None), (5000, "map.pcd"))
    ]
    assert levels == ["bad", "good", "bad"]


@pytest.mark.parametrize(("missed_scans", "expected"), [([4], "within noise"), (range(7), "worse")])
def test_comparison_tells_a_loss_from_noise(run_pt3, tmp_path, truth, missed_scans, expected):
    records = make_records(10)
    a = write_run(tmp_path / "a", records, **make_setup())
    for index in missed_scans:
        del records[index].boxes[0]
    b = write_run(tmp_path / "b", records, **make_setup(min_score=0.85))
    status, output = run_pt3("compare", a, b, *truth, "--report", tmp_path / "changes.html")
    assert (status, output.startswith("FAULT: ")) == (1, True)
    assert [find_row(output, name)[4] for name in ("car AP", "car MOTA")] == [expected] * 2
    assert find_row(output, "pedestrian AP")[4] == "the same"
    assert find_row(output, "detector.min_score") == ["not set", "0.85"]
    assert "only in A" in (tmp_path / "changes.html").read_text()
    status, output = run_pt3("compare", b, a, *truth)
    assert (status, find_row(output, "car AP")[4]) == (0, expected.replace("worse", "better"))


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (KeyError("x"), "internal KeyError: 'x'. Repeat the command"),
        (MemoryError(), "ran out of memory. Free some"),
        (OSError(errno.EACCES, "Permission denied", "a.bag"), "a.bag: Permission denied. Check"),
    ],
)
def test_error_is_a_sentence_with_what_to_do(error, expected):
    assert expected in describe_error(error)


def test_tables_are_aligned_and_keep_every_column(capsys):
    print_tables(make_score_tables({"車": {"x": 1, "y": 0.5}, "[red]b\n": {"x": 120, "y": 10.25}}))
    assert capsys.readouterr().out.splitlines()[1:] == [
        "              x      y",
        "  車          1  0.500",
        "  [red]b\\n  120   10.2",
    ]
    row = {f"class{index}": index for index in np.arange(40).tolist()}
    print_tables(make_score_tables({"a": row, "b": row}))
    output = capsys.readouterr().out
    assert max(map(len, output.splitlines())) <= 120
    assert set(row) <= set(output.split())


def test_terminal_gets_colors_but_not_from_names(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    controller, terminal = pty.openpty()
    with os.fdopen(controller, "rb", buffering=0) as reader, os.fdopen(terminal, "w") as writer:
        with monkeypatch.context() as patch:
            patch.setattr(sys, "stdout", writer)
            with escape_output():
                print_report(Report("", Verdict("bad", "a\x1b[35m")), with_details=False)
        output = reader.read(2**16)
    assert output.startswith(b"\x1b[1;31mFAULT: ")
    assert rb"a\x1b[35m" in output
