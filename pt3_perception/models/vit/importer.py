"""Importer for ViT and DINOv2 in the `transformers` layout, from the hub or a directory."""

from __future__ import annotations

import json
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from pt3_perception.core.errors import InputError
from pt3_perception.models.vit.network import ViT, ViTConfig
from pt3_perception.models.weights import hub

_BLOCK_LAYER_NAMES = {
    "vit": {
        "norm1": "layernorm_before",
        "norm2": "layernorm_after",
        "fc1": "intermediate.dense",
        "fc2": "output.dense",
    },
    "dinov2": {"norm1": "norm1", "norm2": "norm2", "fc1": "mlp.fc1", "fc2": "mlp.fc2"},
}


def compute_encoder_digest(name: str | Path) -> str:
    """SHA-256 of the weights file of the model `name`, as in `load_vit`."""
    return hub.compute_sha256(hub.fetch_image_model_file(str(name), "model.safetensors"))


def load_vit(name: str | Path, expected_digest: str = "") -> ViT:
    """`name` is a hub model, or a directory with `config.json` and `model.safetensors`.

    If `expected_digest` is given, it must be the SHA-256 of the latter.
    """
    config_file, weights_file = (
        hub.fetch_image_model_file(str(name), file) for file in ("config.json", "model.safetensors")
    )
    if expected_digest and hub.compute_sha256(weights_file) != expected_digest:
        raise InputError(
            f"{weights_file} is not the encoder that these weights were trained with: "
            f"expected SHA-256 {expected_digest}"
        )
    try:
        hub_config = json.loads(config_file.read_bytes())
        model_type = hub_config["model_type"]
        if model_type not in _BLOCK_LAYER_NAMES or hub_config["hidden_act"] != "gelu":
            raise ValueError(f"model_type={model_type}, hidden_act={hub_config['hidden_act']}")
        stored = {
            k.removeprefix(f"{model_type}."): v.float() for k, v in load_file(weights_file).items()
        }
        state = _convert_state_dict(
            stored, _BLOCK_LAYER_NAMES[model_type], hub_config["num_hidden_layers"]
        )
        config = ViTConfig(
            width=hub_config["hidden_size"],
            depth=hub_config["num_hidden_layers"],
            heads=hub_config["num_attention_heads"],
            hidden=len(state["encoder.blocks.0.fc1.bias"]),
            patch=hub_config["patch_size"],
            grid=hub_config["image_size"] // hub_config["patch_size"],
            eps=hub_config["layer_norm_eps"],
            layer_scale=model_type == "dinov2",
        )
        model = ViT(config, len(state.get("head.bias", ())))
        model.load_state_dict(state, assign=True)
    except (KeyError, ValueError, RuntimeError, SafetensorError) as error:
        raise InputError(f"{name} is not a ViT or a DINOv2 with a GELU MLP: {error}") from error
    return model.eval()


def _convert_state_dict(
    stored: dict[str, Tensor], names: dict[str, str], depth: int
) -> dict[str, Tensor]:
    state = {
        "encoder.class_token": stored["embeddings.cls_token"],
        "encoder.positions": stored["embeddings.position_embeddings"],
    }
    for parameter in ("weight", "bias"):
        state[f"patches.{parameter}"] = stored[
            f"embeddings.patch_embeddings.projection.{parameter}"
        ]
        state[f"encoder.norm.{parameter}"] = stored[f"layernorm.{parameter}"]
        if f"classifier.{parameter}" in stored:
            state[f"head.{parameter}"] = stored[f"classifier.{parameter}"]
        for block_index in range(depth):
            source_prefix = f"encoder.layer.{block_index}"
            block = {
                layer_name: stored[f"{source_prefix}.{name}.{parameter}"]
                for layer_name, name in (names | {"proj": "attention.output.dense"}).items()
            }
            block["qkv"] = torch.cat(
                [
                    stored[f"{source_prefix}.attention.attention.{n}.{parameter}"]
                    for n in ("query", "key", "value")
                ]
            )
            for layer_name, values in block.items():
                state[f"encoder.blocks.{block_index}.{layer_name}.{parameter}"] = (
                    values.t().contiguous()
                )
            if f"{source_prefix}.layer_scale1.lambda1" in stored:
                scales = [stored[f"{source_prefix}.layer_scale{n}.lambda1"] for n in (1, 2)]
                state[f"encoder.blocks.{block_index}.scales"] = torch.stack(scales)
    return state
