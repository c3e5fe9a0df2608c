"""A run's output directory: its checkpoint, its weights, its recipe and its log."""

from __future__ import annotations

import json
import logging
import shlex
from dataclasses import asdict, dataclass, field
from io import BytesIO
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

import torch
from ruamel.yaml import YAML
from torch import nn

from pt3_perception import __version__
from pt3_perception.core.atomic_files import write_atomically
from pt3_perception.core.errors import InputError
from pt3_perception.io.output_files import prepare_output_directory
from pt3_perception.models.weights.file import save_weights
from pt3_perception.models.weights.metadata import ModelMetadata
from pt3_perception.training.recipe import Recipe

FORMAT_VERSION = 3
_log = logging.getLogger(__name__)
_NEUTRAL_OPTIONS = ("steps", "epochs", "minutes", "workers", "cache", "device", "terms")
"""A finished run that differs only in these needs no new training."""
_MIN_STATE_COPIES = 2.5
"""Disk space in model sizes: the checkpoint's weights and one moment, and the float16 file."""


@dataclass
class RunState:
    """Everything but the weights and the optimizers that a resumed run needs."""

    step: int = 0
    """The number of finished steps."""
    clock_progress: float = 0.0
    """The fraction of `minutes` that has elapsed."""
    skipped_steps: int = 0
    """The number of steps whose gradient was not finite."""
    losses: dict[str, float] = field(default_factory=dict)
    """The mean of each term over the latest steps."""
    saved_loss: float | None = None
    """The sum of `losses` at the last checkpoint."""


class RunDirectory:
    def __init__(
        self, path: Path, metadata: ModelMetadata, recipe: Recipe, data_digest: str
    ) -> None:
        self._path, self._metadata = path, metadata
        self._options = recipe.model_dump(mode="json") | {"steps": recipe.max_steps, "epochs": None}
        self.weights_path = path / "weights.safetensors"
        self._checkpoint_path = path / "checkpoint.pt"
        self._saved_options: dict[str, Any] = {}
        self._identity = {
            "network": metadata.model_dump_json(exclude={"terms"}) + recipe.optimizer,
            "dataset": data_digest,
            "seed": recipe.seed,
            "--start": recipe.start,
            "teacher": [recipe.teacher, recipe.label_teacher, recipe.box_teacher],
        }

    def restore(self, model: nn.Module) -> tuple[RunState, list[dict[int, Any]] | None]:
        """Load the checkpoint, if any, into `model`. Return its state and its optimizers'."""
        model_bytes = sum(weight.nbytes for weight in model.parameters() if weight.requires_grad)
        prepare_output_directory(self._path, required_bytes=int(_MIN_STATE_COPIES * model_bytes))
        if not self._checkpoint_path.exists():
            if self.weights_path.exists():
                raise InputError(
                    f"{self._path} holds weights but no checkpoint: {self._get_restart_advice()}"
                )
            return RunState(), None
        checkpoint = self._read_checkpoint()
        if checkpoint.get("format") != FORMAT_VERSION:
            raise InputError(
                f"{self._checkpoint_path} has format {checkpoint.get('format')}, expected "
                f"{FORMAT_VERSION}: pass its weights to --start, with a new --out"
            )
        for name, value in self._identity.items():
            if checkpoint["identity"][name] != value:
                raise InputError(
                    f"{self._path} holds a run of another {name}: {self._get_restart_advice()}"
                )
        model.load_state_dict(checkpoint["model"])
        self._saved_options = checkpoint["options"]
        return RunState(**checkpoint["state"]), checkpoint["optimizers"]

    def _read_checkpoint(self) -> dict[str, Any]:
        """`torch.save` writes a ZIP archive with CRCs, which `torch.load` does not verify."""
        content = BytesIO(self._checkpoint_path.read_bytes())
        try:
            with ZipFile(content) as archive:
                damaged_member = archive.testzip()
            if damaged_member:
                raise BadZipFile(f"wrong CRC of {damaged_member}")
            content.seek(0)
            return dict(torch.load(content, map_location="cpu", weights_only=True))
        except Exception as error:  # a damaged archive raises almost anything
            raise InputError(
                f"{self._checkpoint_path} is damaged ({type(error).__name__}): "
                f"{self._get_restart_advice()}"
            ) from error

    def _get_restart_advice(self) -> str:
        start_option = f"--start {shlex.quote(str(self.weights_path))}"
        continuation = f". To continue from its weights, add {start_option}"
        return f"choose a new --out{continuation if self.weights_path.exists() else ''}"

    def report_finished(self, state: RunState) -> None:
        """Warn that no step is left. Raises InputError if the options ask for another training."""
        message = f"{self._path} holds a run that finished at step {state.step}"
        for name, value in self._options.items():
            if (
                name not in _NEUTRAL_OPTIONS
                and (saved := self._saved_options.get(name, value)) != value
            ):
                raise InputError(
                    f"{message} with {name}={saved}, not {value}: raise --steps to extend it, or "
                    f"{self._get_restart_advice()}"
                )
        _log.warning("%s, so nothing was trained: raise --steps to extend it", message)

    def save(self, model: nn.Module, state: RunState, optimizers: list[dict[int, Any]]) -> None:
        checkpoint = {
            "format": FORMAT_VERSION,
            "identity": self._identity,
            "options": self._options,
            "state": asdict(state),
            "model": model.state_dict(),
            "optimizers": optimizers,
        }
        torch.save(checkpoint, content := BytesIO())  # it would report a full disk as RuntimeError
        with write_atomically(self._checkpoint_path) as file:
            file.write(content.getbuffer())
        self.save_weights(model)
        self._save_recipe()

    def _save_recipe(self) -> None:
        """Record the options, as a file for `--config`."""
        yaml = YAML(typ="safe", pure=True)
        yaml.default_flow_style = False
        yaml.representer.sort_base_mapping_type_on_output = False  # `classes` is ordered
        with write_atomically(self._path / "recipe.yaml") as file:
            file.write(f"# pt3 {__version__}, data digest {self._identity['dataset']}\n".encode())
            yaml.dump(
                {name: value for name, value in self._options.items() if value is not None}, file
            )

    def save_weights(self, model: nn.Module) -> None:
        save_weights(self.weights_path, self._metadata, model)

    def append_log(self, row: dict[str, float]) -> None:
        with (self._path / "log.jsonl").open("a") as log:
            print(json.dumps(row), file=log)
