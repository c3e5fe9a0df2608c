"""A damaged weights file is rejected, with or without a checksum."""

from pathlib import Path

import numpy as np
import pytest

import pt3_perception as pt3
from pt3_perception.models.weights.file import load_weights, save_weights
from pt3_perception.models.weights.metadata import ModelMetadata

WITHOUT_CHECKSUM = sorted((Path(__file__).parents[1] / "formats/weights-1").iterdir())


def get_data_offset(content):
    return 8 + int.from_bytes(content[:8], "little")


def test_checksum_detects_a_changed_bit_or_setting(tmp_path):
    path = tmp_path / "weights.safetensors"
    save_weights(path, *load_weights(WITHOUT_CHECKSUM[2], ModelMetadata))
    content = path.read_bytes()
    assert load_weights(path, ModelMetadata)[0].role == "detector"
    offsets = np.random.default_rng(0).integers(get_data_offset(content), len(content), 20)
    for offset in [*offsets, content.index(b"min_score") + len(r"min_score\":0.")]:
        damaged = bytearray(content)
        damaged[offset] ^= 1
        path.write_bytes(damaged)
        with pytest.raises(pt3.InputError, match="does not match its SHA-256"):
            load_weights(path, ModelMetadata)


@pytest.mark.parametrize("source", WITHOUT_CHECKSUM, ids=lambda path: path.stem)
def test_zeroed_block_is_detected_without_checksum(source, tmp_path):
    content = bytearray(source.read_bytes())
    start = (get_data_offset(content) + len(content)) // 2
    end = min(start + 4096, len(content))
    content[start:end] = bytes(end - start)
    (path := tmp_path / source.name).write_bytes(content)
    with pytest.raises(pt3.InputError, match="is zeroed"):
        load_weights(path, ModelMetadata)
