"""Model initialization: random, or from trained weights adapted to the run's classes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from torch import nn

from pt3_perception.core.errors import InputError
from pt3_perception.models.weights.file import load_weights
from pt3_perception.models.weights.metadata import (
    DetectorMetadata,
    ModelMetadata,
    SegmenterMetadata,
)
from pt3_perception.training.recipe import Recipe

MetadataT = TypeVar("MetadataT", bound=ModelMetadata)


def initialize_model(
    metadata_class: type[MetadataT],
    new_metadata: MetadataT,
    recipe: Recipe,
    get_overrides: Callable[[Any], dict[str, object]],
) -> tuple[MetadataT, nn.Module]:
    """Build the model of `recipe.start`, or else of `new_metadata`.

    `get_overrides` maps that metadata to the fields that this run replaces.
    """
    base_metadata, trained_model = new_metadata, None
    sources = _read_teacher_metadata(metadata_class, recipe)
    if recipe.start:
        base_metadata, trained_model = load_weights(recipe.start, metadata_class)
        sources = {"starting weights": base_metadata} | sources
    terms = recipe.terms
    for name, source in sources.items():
        if source.terms not in terms:
            terms += f"; and, from its {name}, {source.terms}"
    overrides = {
        "terms": terms,
        "heights": _select_heights(sources.get("starting weights") or sources.get("teacher")),
        **get_overrides(base_metadata),
    }
    metadata = base_metadata.model_copy(update=overrides)
    model = metadata.build_model()
    if trained_model:
        base_classes = getattr(base_metadata, "classes", ())
        for name in set(recipe.class_aliases.values()) - set(base_classes):
            raise InputError(
                f"class_aliases names {name!r}, but the classes of {recipe.start} are "
                f"{', '.join(base_classes)}"
            )
        classes = (recipe.class_aliases.get(n, n) for n in getattr(metadata, "classes", ()))
        _copy_weights(trained_model, base_classes, model, tuple(classes))
    return metadata, model


def _select_heights(source: ModelMetadata | None) -> str:
    """A scan network that starts from weights, or distills them, keeps their input.

    The surface puts a sidewalk at height 0 and the height field does not, so a change would cost
    thousands of steps.
    """
    return source.heights if isinstance(source, SegmenterMetadata | DetectorMetadata) else "surface"


def _read_teacher_metadata(
    student_class: type[ModelMetadata], recipe: Recipe
) -> dict[str, ModelMetadata]:
    """The metadata of each of the recipe's teachers, by its kind."""
    teachers: dict[str, tuple[str | None, type[ModelMetadata]]] = {
        "teacher": (recipe.teacher, student_class),
        "label teacher": (recipe.label_teacher, SegmenterMetadata),
        "box teacher": (recipe.box_teacher, DetectorMetadata),
    }
    return {
        source: load_weights(name, metadata_class)[0]
        for source, (name, metadata_class) in teachers.items()
        if name
    }


def initialize_object_model(
    new_metadata: MetadataT,
    recipe: Recipe,
    metadata_fields: Sequence[str],
    config_fields: Sequence[str],
) -> tuple[MetadataT, nn.Module]:
    """As `initialize_model`, but the named fields always come from `new_metadata`."""

    def get_overrides(base_metadata: Any) -> dict[str, object]:
        config_values = {
            name: getattr(vars(new_metadata)["config"], name) for name in config_fields
        }
        overrides = {
            name: value for name, value in vars(new_metadata).items() if name in metadata_fields
        }
        return overrides | {"config": replace(base_metadata.config, **config_values)}

    return initialize_model(type(new_metadata), new_metadata, recipe, get_overrides)


def _copy_weights(
    source: nn.Module, source_classes: tuple[str, ...], target: nn.Module, classes: tuple[str, ...]
) -> None:
    """Copy the tensors of equal shape. The class layer is matched by class name."""
    target_state, source_state = target.state_dict(), source.state_dict()
    for name in target_state.keys() & source_state.keys():
        target_tensor, source_tensor = (
            tensors[name].t() if name == "starts" else tensors[name]
            for tensors in (target_state, source_state)
        )
        is_class_layer = name.startswith(("head.", "starts")) or ".hm.output." in name
        if classes == source_classes or not is_class_layer:
            if target_tensor.shape == source_tensor.shape:
                target_tensor.copy_(source_tensor)
        elif source_tensor.shape[-1] == len(source_classes):
            for index, class_name in enumerate(classes):
                if class_name in source_classes:
                    target_tensor[..., index] = source_tensor[..., source_classes.index(class_name)]
