"""Weights files: safetensors with JSON metadata under the key `card`, or an author's checkpoint."""

from __future__ import annotations

from pathlib import Path
from typing import TypeVar

import torch
from pydantic import ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import nn

from pt3_perception.core.atomic_files import write_atomically
from pt3_perception.core.errors import InputError
from pt3_perception.models.largekernel3d import centerpoint
from pt3_perception.models.ptv3 import pointcept
from pt3_perception.models.weights import hub
from pt3_perception.models.weights.checkpoints import read_state_dict
from pt3_perception.models.weights.integrity import (
    CHECKSUM_KEY,
    compute_checksum,
    has_zeroed_sector,
)
from pt3_perception.models.weights.metadata import ModelMetadata, parse_metadata
from pt3_perception.ops.forking import register_fork_handler

_FORMAT_BY_HEIGHTS = {"height_field": "1", "surface": "2"}
"""Release 0.1.0 ignores the key `heights`, so it must refuse the files that depend on it."""
SHIPPED_DIRECTORY = Path(__file__).parents[2] / "weights"
MetadataT = TypeVar("MetadataT", bound=ModelMetadata)


def save_weights(path: Path, metadata: ModelMetadata, model: nn.Module) -> None:
    """Matrices are stored as float16; norms and biases keep their precision."""
    tensors = {
        name: (tensor.half() if tensor.dim() > 1 else tensor).cpu().contiguous()
        for name, tensor in model.state_dict().items()
        if not name.startswith(metadata.external_prefixes)
    }
    card, version = metadata.model_dump_json(), _FORMAT_BY_HEIGHTS[metadata.heights]
    checksum = compute_checksum(card, tensors)
    with write_atomically(path) as file:
        file.write(save(tensors, {"pt3_format": version, "card": card, CHECKSUM_KEY: checksum}))


def is_checkpoint(name: str | Path) -> bool:
    return Path(name).suffix.lower() in (".pth", ".pt")


def load_weights(
    name: str | Path, metadata_class: type[MetadataT], encoder: str | None = None
) -> tuple[MetadataT, nn.Module]:
    """Load a shipped or published `name`, or a path. A missing or mismatched tensor is an error.

    The file must hold a `metadata_class`. `encoder` is a directory that replaces the hub as the
    source of an external image encoder.
    """
    shipped_name = (
        {"default": metadata_class.role, "rangevit": "rangevit"}.get(name)
        if isinstance(name, str)
        else None
    )
    path = (
        SHIPPED_DIRECTORY / f"{shipped_name}.safetensors"
        if shipped_name
        else Path(name).expanduser()
    )
    if isinstance(name, str) and name in hub.PUBLISHED:
        if hub.PUBLISHED[name].role != metadata_class.role:
            raise InputError(
                f"{name} holds a {hub.PUBLISHED[name].role}, not a {metadata_class.role}"
            )
        path = hub.fetch_checkpoint(name)
    if not path.is_file():
        raise InputError(
            f"no weights file at {path}: give default, rangevit, {', '.join(hub.PUBLISHED)}, "
            "a file from `pt3 train` or an author's .pth"
        )
    register_fork_handler()
    with torch.random.fork_rng(devices=[]):  # loading preserves the caller's RNG state
        metadata, model = (
            _import_checkpoint(path) if is_checkpoint(path) else _read_safetensors(path, encoder)
        )
    if not isinstance(metadata, metadata_class):
        raise InputError(f"{path} holds a {metadata.role}, not a {metadata_class.role}")
    if not all(tensor.isfinite().all() for tensor in model.state_dict().values()):
        raise InputError(f"{path} holds weights that are not finite: its training diverged")
    return metadata, model.eval().requires_grad_(requires_grad=False)


def _read_safetensors(path: Path, encoder: str | None) -> tuple[ModelMetadata, nn.Module]:
    try:
        with safe_open(path, "pt") as file:
            header = file.metadata() or {}
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    except (SafetensorError, OSError) as error:
        raise InputError(f"{path} is not a readable safetensors file: {error}") from error
    if "pt3_format" not in header:
        raise InputError(f"{path} was not written by `pt3 train`: it has no pt3_format")
    if header["pt3_format"] not in _FORMAT_BY_HEIGHTS.values():
        raise InputError(f"{path} has weights format {header['pt3_format']}: upgrade pt3")
    card, checksum = header.get("card", ""), header.get(CHECKSUM_KEY)
    if checksum is not None and checksum != compute_checksum(card, tensors):
        raise InputError(
            f"{path} is damaged: its content does not match its SHA-256; copy it again"
        )
    try:
        metadata = parse_metadata(card)
        model = metadata.build_model()
        if checksum is None and has_zeroed_sector(tensors, model.state_dict()):
            raise InputError(f"{path} is damaged: a block of its weights is zeroed; copy it again")
        model.load_state_dict(tensors | metadata.load_external_state(encoder))
    except (ValidationError, RuntimeError) as error:
        raise InputError(f"{path} does not match the network it describes: {error}") from error
    return metadata, model


def _import_checkpoint(path: Path) -> tuple[ModelMetadata, nn.Module]:
    state = read_state_dict(path)
    metadata: ModelMetadata
    if pointcept.IDENTIFYING_KEY in state:
        metadata, load_checkpoint = pointcept.METADATA, pointcept.load_checkpoint
    elif centerpoint.IDENTIFYING_KEY in state:
        metadata, load_checkpoint = centerpoint.METADATA, centerpoint.load_checkpoint
    else:
        raise InputError(f"{path} is neither the authors' PTv3 nor their LargeKernel3D")
    model = metadata.build_model()
    try:
        load_checkpoint(model, state)
    except InputError as error:
        raise InputError(f"{path} is not the released nuScenes {metadata.role}: {error}") from error
    return metadata, model
