"""Parameter files with several namespaces, and malformed ones."""

import pytest

import pt3_perception as pt3
from pt3_perception.io.config import read_config

FLEET_CONFIG = """
/**: {ros__parameters: {obstacle_height: 0.3, min_score: 0.3}}
/yard/**: {ros__parameters: {min_score: 0.4}}
/yard/truck1/segmenter: {ros__parameters: {obstacle_height: 1.0}}
/yard/truck2:
  detector: {ros__parameters: {min_score: 0.6}}
/shuttle/*: {ros__parameters: {obstacle_height: 0.5}}
detector: {ros__parameters: {min_score: 0.9}}
localizer: false
"""


@pytest.fixture
def read_text(tmp_path):
    def read(text, namespace=None):
        (tmp_path / "config.yaml").write_text(text)
        return read_config(tmp_path / "config.yaml", namespace)

    return read


@pytest.mark.parametrize(
    ("namespace", "expected"),
    [
        ("yard/truck1", (1.0, 0.4)),
        ("/yard/truck2/", (0.3, 0.6)),
        ("yard/truck3", (0.3, 0.4)),
        ("shuttle", (0.5, 0.3)),
        ("/", (0.3, 0.9)),
    ],
)
def test_namespace_selects_its_sections(read_text, namespace, expected):
    settings = read_text(FLEET_CONFIG, namespace)
    assert (settings.segmenter.obstacle_height, settings.detector.min_score) == expected
    assert settings.localizer is None


@pytest.mark.parametrize("namespace", [None, "shutle"])
def test_missing_or_unknown_namespace_lists_the_choices(read_text, namespace):
    with pytest.raises(pt3.InputError, match="/, /shuttle, /yard/truck1, /yard/truck2"):
        read_text(FLEET_CONFIG, namespace)


def test_single_namespace_needs_no_selection(read_text):
    lines = FLEET_CONFIG.splitlines()
    settings = read_text("\n".join([*lines[:4], lines[-1]]))
    assert (settings.segmenter.obstacle_height, settings.detector.min_score) == (1.0, 0.4)


def test_date_is_a_string(read_text):
    assert read_text("localizer: {map: 2024-31-12}").localizer.map == "2024-31-12"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        pytest.param("detector: " + "[" * 600 + "]" * 600, "nested", id="deep"),
        pytest.param("# " * 2**18, "characters", id="long"),
        pytest.param(
            "a0: &a0 [1]\n"
            + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(9)),
            "aliases",
            id="aliases",
        ),
        ("detector: &loop {min_score: *loop}", "nested"),
        ("detector: {min_score: !!float high}", "high"),
        ("detector: {min_score: !!bool maybe}", "maybe"),
        ("{[1, {a: 2}]: 3}", "config"),
        ('localizer: {map: "a\\0b"}', "null character"),
        ("localizer: {map: ~no_such_user/map.pcd}", "home directory"),
    ],
)
def test_malformed_config_raises_input_error(read_text, text, cause):
    with pytest.raises(pt3.InputError, match=cause):
        read_text(text)
