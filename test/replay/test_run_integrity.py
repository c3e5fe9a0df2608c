"""A run's directory when it is damaged, or used again."""

import json
from dataclasses import replace

import pytest
from support import write_bag

import pt3_perception as pt3
from pt3_perception.io.config import read_config
from pt3_perception.replay import run, runner
from pt3_perception.replay.fleet import FleetOutput
from pt3_perception.replay.run_config import RunConfig

SETTINGS = read_config({"detector": {"min_score": 0.4}, "segmenter": False, "localizer": False})


@pytest.mark.parametrize("name", ["result/result_0.mcap", "boxes.jsonl"])
def test_resume_rebuilds_a_zeroed_file(name, tmp_path, frames, monkeypatch, caplog):
    bag = write_bag(tmp_path / "bag", [frame.scan for frame in frames[:3]])
    config = RunConfig(bag, tmp_path / "output", SETTINGS)
    monkeypatch.setattr(runner, "CHECKPOINT_INTERVAL", 2)

    def interrupt_at_end(groups, _):
        yield from groups
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run.replay(config, interrupt_at_end)
    expected = (path := config.output_directory / name).read_bytes()
    path.write_bytes(expected[:100] + bytes(50) + expected[150:])
    summary = run.replay(config)
    assert f"{name} is truncated or damaged" in caplog.text
    assert path.read_bytes()[:300] == expected[:300]
    assert summary["used"] == 3
    assert summary["settings"]["settings"]["detector"]["min_score"] == 0.4


def finish_batch(config, bag_path):
    """Record `bag_path` as a batch run that has finished it would."""
    output = FleetOutput(config, {bag_path.name: bag_path})
    (directory := config.output_directory / bag_path.name).mkdir(exist_ok=True)
    (directory / "scans.jsonl").touch()
    output.write_report(
        {bag_path.name: {"error": None, "workers_died": 0, "figures": {"scans": 5}}}
    )


def test_second_batch_run_adds_to_the_summary_or_is_rejected(tmp_path):
    config = RunConfig(tmp_path, tmp_path / "output", SETTINGS)
    first, second = tmp_path / "first.mcap", tmp_path / "second.mcap"
    for path in (first, second):
        path.touch()
        finish_batch(config, path)
    summary = (summary_path := tmp_path / "output/summary.json").read_text()
    assert list(json.loads(summary)["bags"]) == [first.name, second.name]
    FleetOutput(config, {first.name: first}).write_report({})  # an interrupted repetition
    with pytest.raises(pt3.InputError, match="another map, config"):
        finish_batch(replace(config, settings=read_config(None)), first)
    first.write_bytes(b"another recording")
    with pytest.raises(pt3.InputError, match="another bag than"):
        finish_batch(config, first)
    assert summary_path.read_text() == summary


def test_batch_run_without_results_accepts_corrected_settings(tmp_path):
    config = RunConfig(tmp_path, tmp_path / "output", SETTINGS)
    FleetOutput(replace(config, topic="/misspelled"), {"a.mcap": tmp_path / "a"}).write_report({})
    finish_batch(config, tmp_path / "a.mcap")
    assert json.loads((tmp_path / "output/summary.json").read_text())["settings"]["topic"] is None
