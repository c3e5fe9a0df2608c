"""The four networks on the Triton backend: on a GPU, or else in Triton's interpreter."""

import torch

import pt3_perception as pt3
from pt3_perception.models.largekernel3d import centerpoint
from pt3_perception.models.ptv3 import pointcept
from pt3_perception.models.weights.file import save_weights
from pt3_perception.ops.gpu.backend import TritonBackend
from pt3_perception.ops.gpu.engine import Bucket

META = torch.device("meta")
NETWORK_NAMES = ("segmenter", "detector", "paper-ptv3", "paper-largekernel3d")


def create_meta_bucket(name, directory, *, low_precision=True):
    """A full-size bucket on tensors with no data, where reading a value or a size from one raises.

    The caller replaces `launch.launch_kernel`.
    """
    network_class, weights = (
        pt3.Detector if name in NETWORK_NAMES[1::2] else pt3.Segmenter,
        "default",
    )
    if name.startswith("paper"):
        metadata = pointcept.METADATA if network_class is pt3.Segmenter else centerpoint.METADATA
        save_weights(weights := directory / f"{name}.safetensors", metadata, metadata.build_model())
    network = network_class.load(weights, device="cpu")
    network.model.to(META)
    with torch.no_grad():
        return Bucket(network.forward, TritonBackend(low_precision=low_precision), META, 2**17)
