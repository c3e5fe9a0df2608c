"""A user's own class names keep what the starting weights know."""

import numpy as np
import pytest

import pt3_perception as pt3
from pt3_perception.models.weights.file import save_weights
from pt3_perception.models.weights.metadata import SegmenterMetadata
from pt3_perception.training.initialization import initialize_model
from pt3_perception.training.networks import SEGMENTER_METADATA
from pt3_perception.training.recipe import Recipe
from pt3_perception.training.tasks import _get_class_overrides


def initialize_segmenter(path, aliases):
    classes = {name: index for index, name in enumerate(aliases)}
    recipe = Recipe(start="default", classes=classes, class_aliases=aliases)
    metadata, model = initialize_model(
        SegmenterMetadata, SEGMENTER_METADATA, recipe, lambda m: _get_class_overrides(m, recipe)
    )
    save_weights(path, metadata, model)
    return pt3.Segmenter.load(path)


def test_renamed_classes_with_no_ground_class_keep_labels_and_ground(tmp_path, frames, segmenter):
    aliases = {f"my {name}": name for name in reversed(segmenter.metadata.classes)}
    labels = initialize_segmenter(tmp_path / "w", aliases)(frames[0].scan)
    same_names = {name: name for name in segmenter.metadata.classes}
    expected = initialize_segmenter(tmp_path / "same", same_names)(frames[0].scan)
    assert np.mean(8 - labels.ids == expected.ids) > 0.999
    assert labels.ground[frames[0].labels == 0].mean() > 0.95
    assert not labels.warning


def test_unknown_alias_is_refused(tmp_path):
    with pytest.raises(pt3.InputError, match=r"'tarmac'.*road, sidewalk"):
        initialize_segmenter(tmp_path / "w", {"asphalt": "tarmac"})
