"""`pt3 bench`, on a CPU."""

import json

import pytest
from support import (
    write_bag,
)

import pt3_perception as pt3
from pt3_perception.benchmarks import entry_points


def test_bench_runs_without_spconv(run_pt3, tmp_path, frames, monkeypatch):
    monkeypatch.setattr("pt3_perception.benchmarks.timing.find_spec", lambda _: None)
    bag = write_bag(tmp_path / "bag", [pt3.Scan(frames[0].scan.xyz[::9])])
    assert run_pt3("bench", bag, "--rounds", 1, "--out", tmp_path / "b.json")[0] == 0
    results = json.loads((tmp_path / "b.json").read_text())["results"]
    assert len(results) == 7
    assert all("ours (ms)" in row and "spconv (ms)" not in row for row in results.values())


def test_bench_agrees_with_spconv(run_pt3, tmp_path, frames):
    pytest.importorskip("spconv", reason="spconv is not installed; `make test-legacy` runs this")
    bag = write_bag(tmp_path / "bag", [pt3.Scan(frames[0].scan.xyz[::3])])
    assert run_pt3("bench", bag, "--rounds", 1, "--out", tmp_path / "b.json")[0] == 0
    results = json.loads((tmp_path / "b.json").read_text())["results"]
    assert len(results) == 7
    for row in results.values():
        assert row["speed-up on spconv"] == pytest.approx(row["spconv (ms)"] / row["ours (ms)"])
    assert results["default segmenter"]["agreement"] > 0.99
    assert results["default detector"]["agreement"] > 0.9


def test_bench_tracks_simulated_drive(run_pt3, tmp_path):
    assert (
        run_pt3("bench", "--of", "localization", "--scans", 5, "--out", tmp_path / "b.json")[0] == 0
    )
    results = json.loads((tmp_path / "b.json").read_text())["results"]
    for case in ("with no map", "in a map of every fifth scan"):
        assert results[f"tracking: ours, {case}"]["poses"] == 5
        assert results[f"tracking: ours, {case}"]["worst error (m)"] < 0.05


def test_bench_times_optional_networks_and_entry_points(run_pt3, hub, tmp_path, monkeypatch):
    monkeypatch.setattr(entry_points, "_SENSORS", [(16, 500)])
    monkeypatch.setattr(entry_points, "_FIXED_SIZE_COMMANDS", {"--help": "--help"})
    monkeypatch.setattr(entry_points, "_COMMANDS", {"map": entry_points._COMMANDS["map"]})
    results = {}
    for benchmark_name in ("optional", "width"):
        out = tmp_path / f"{benchmark_name}.json"
        assert (
            run_pt3("bench", "--of", benchmark_name, "--scans", 2, "--rounds", 1, "--out", out)[0]
            == 0
        )
        results |= json.loads(out.read_text())["results"]
    assert {"PCT, per object", "per scan", "per shape", "DINOv2-S, per image"} < results.keys()
    assert results["16 beams by 500 columns, commands (s)"].keys() == {"simulate", "map"}
    assert all(value > 0 for row in results.values() for value in row.values())
