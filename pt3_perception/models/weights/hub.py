"""Published checkpoints, fetched once from the model hub."""

from __future__ import annotations

from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

from pt3_perception.core.errors import InputError


class PublishedCheckpoint(NamedTuple):
    role: str
    repository: str
    file: str
    revision: str
    digest: str
    """SHA-256 of the file."""


PUBLISHED = {
    "ptv3-nuscenes": PublishedCheckpoint(
        "segmenter",
        "Pointcept/PointTransformerV3",
        "nuscenes-semseg-pt-v3m1-0-base/model/model_best.pth",
        "5e25cfaf759289b03db1f90f143b3dc5172929d3",
        "e2774d2fa1dd33e640a514afe0bd1e5af94eb08be19d08d1f9402f20dfd6db94",
    )
}
DINOV2 = "facebook/dinov2-small"
# Shipped weights are trained with exactly this revision.
_IMAGE_REVISIONS = {DINOV2: "ed25f3a31f01632728cabb09d1542f84ab7b0056"}


def fetch_checkpoint(name: str) -> Path:
    """The verified path of `PUBLISHED[name]` in the hub's cache, downloaded if it is absent."""
    _, repository, file, revision, expected_digest = PUBLISHED[name]
    advice = f"download {file} from {repository} on Hugging Face, and give its path as `weights`"
    path = _download_file(repository, file, revision, f"cannot fetch {name}: {advice}")
    if compute_sha256(path) != expected_digest:
        raise InputError(
            f"{path.resolve()} does not have the published SHA-256: delete it and try again"
        )
    return path


def compute_sha256(path: Path) -> str:
    hasher = sha256()
    with path.open("rb") as stream:
        while chunk := stream.read(1 << 20):
            hasher.update(chunk)
    return hasher.hexdigest()


def fetch_image_model_file(name: str, file: str) -> Path:
    """The path of `file` of the model `name`, which is a local directory or a hub repository."""
    if (directory := Path(name).expanduser()).is_dir():
        return directory / file
    advice = "copy the model's directory from Hugging Face, and give its path as `encoder`"
    return _download_file(name, file, _IMAGE_REVISIONS.get(name), f"cannot fetch {name}: {advice}")


def _download_file(repository: str, file: str, revision: str | None, error_message: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, file, revision=revision))
    except Exception as error:  # its HTTP client's errors propagate too
        raise InputError(f"{error_message} ({error})") from error
