import runpy
from pathlib import Path
from xml.etree import ElementTree as ET

import pytest

import pt3_perception as pt3
from pt3_perception.core.settings.pipeline import PipelineSettings
from pt3_perception.io.config import read_config

ROOT = Path(__file__).parents[2]


def test_generated_files_and_package_version_are_current():
    for path, render in runpy.run_path(str(ROOT / "scripts/reference.py"))["FILES"].items():
        assert path.read_text(encoding="utf-8") == render(), "run `make reference`"
    assert read_config(ROOT / "config/default.yaml") == PipelineSettings()
    assert ET.parse(ROOT / "package.xml").findtext("version") == pt3.__version__


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_config_sections_parse_in_any_encoding(tmp_path, encoding):
    text = "/**:\n  ros__parameters:\n    sensor_height: 2\n    use_sim_time: true\n"
    text += "detector:\n  min_score: 5e-1\n  max_unseen: 3\nlocalizer: false\n"
    (tmp_path / "c.yaml").write_text(text, encoding=encoding, newline="\r\n")
    settings = read_config(tmp_path / "c.yaml")
    assert (settings.segmenter.sensor_height, settings.detector.sensor_height) == (2, 2)
    assert (settings.detector.min_score, settings.tracker.max_unseen) == (0.5, 3)
    assert settings.localizer is None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("detector: {min_scor: 0.5}", "did you mean min_score"),
        ("/**: {sensor_heigth: 2}", "did you mean sensor_height"),
        ("detector: {min_score: 50}", "min_score.*less than or equal to 1"),
        ("detecter: {}", "unknown section detecter"),
        ("detector: {}\ndetector: {}", "duplicate key"),
        ("detector: {map_frame: a}\nlocalizer: {map_frame: b}", "same for every node"),
        ("detector: [", "c.yaml"),
        ("- 1", "`name: value` lines"),
    ],
)
def test_invalid_config_error_gives_cause(tmp_path, text, message):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(pt3.InputError, match=message):
        read_config(tmp_path / "c.yaml")


def test_unknown_keyword_error_suggests_closest_name():
    with pytest.raises(pt3.InputError, match="did you mean backend"):
        pt3.Segmenter.load(backnd="cpu")
