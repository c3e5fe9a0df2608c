"""`pt3 train`."""

from __future__ import annotations

import math
import time
from collections import deque
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import Parameter

from pt3_perception.cli.terminal import show_progress
from pt3_perception.core.atomic_files import create_temporary_directory
from pt3_perception.core.settings.base import parse_settings
from pt3_perception.training.recipe import Recipe

if TYPE_CHECKING:
    from pt3_perception.training.engine.checkpoints import RunState

_PROGRESS_TOTAL = 1000


def train(
    network: Literal[
        "segmenter", "detector", "registrar", "classifier", "parts", "normals", "shapes"
    ],
    /,
    *data: Path,
    out: Path,
    config: Path | None = None,
    options: Annotated[Recipe | None, Parameter(name="*")] = None,
) -> None:
    """Train a network. Stop at any time: the same command resumes from the last checkpoint.

    Args:
        network: The network to train.
        data: Dataset directories, or indexes (.jsonl) such as `pt3 simulate --streets` writes.
            For the last four networks, a directory holds single objects.
        out: The directory for `weights.safetensors`, the checkpoint, the recipe and the log.
        config: A YAML file of the options below, which override it.
        options: The recipe.
    """
    start_time = time.monotonic()
    from pt3_perception.io.config import read_yaml
    from pt3_perception.io.datasets import objects
    from pt3_perception.io.datasets.layouts import open_datasets, open_objects
    from pt3_perception.io.output_files import require_writable
    from pt3_perception.training.data.digest import compute_data_digest
    from pt3_perception.training.data.validation import select_training_data

    overrides = options.model_dump(exclude_unset=True) if options else {}
    recipe = options or Recipe()
    if config:
        recipe = read_yaml(config, lambda values: parse_settings(Recipe, {**values, **overrides}))
    require_writable(out)
    is_object_network = network not in ("segmenter", "detector", "registrar")
    if is_object_network:
        data = tuple(objects.resolve_object_directory(path, network) for path in data)
    object_samples, source_scans = open_objects(data, "train") if is_object_network else ([], [])
    scans = (
        nullcontext(source_scans)
        if is_object_network
        else open_datasets(data, recipe.label_set, recipe.topic)
    )
    with scans as all_entries, create_temporary_directory("samples") as temporary_directory:
        entries, crops = select_training_data(all_entries, recipe)
        from pt3_perception.training import tasks
        from pt3_perception.training.engine import distributed, loop
        from pt3_perception.training.objects import tasks as object_tasks

        with distributed.join_process_group(recipe.device) as context:
            if is_object_network:
                part_names = objects.read_part_names(data[0]) if data else []
                task, model = object_tasks.prepare_object_task(
                    network, object_samples, part_names, (entries, crops), recipe, context.device
                )
            else:
                cache_directory = recipe.cache or temporary_directory
                task, model = tasks.prepare_task(
                    network, entries, crops, recipe, context.device, cache_directory
                )
            if recipe.epochs and "steps" not in overrides:
                steps = math.ceil(recipe.epochs * task.epoch_size / recipe.batch)
                recipe = recipe.model_copy(update={"steps": steps})
            digest = compute_data_digest(entries, crops, object_samples)
            run = loop.train(
                task, model, out, recipe, context, data_digest=digest, start_time=start_time
            )
            if context.rank == 0:
                run = show_progress(run, _PROGRESS_TOTAL, network, _describe_step)
            deque(run, 0)
    if context.rank == 0:
        print(f"Weights: {out / 'weights.safetensors'}")


def _describe_step(step: tuple[RunState, float]) -> tuple[int, str]:
    state, fraction = step
    losses = " ".join(f"{name} {value:.3f}" for name, value in state.losses.items())
    return int(fraction * _PROGRESS_TOTAL), f"step {state.step} {losses}"
