"""Everything that decides a training run. `pt3 train` takes it as options, or from a file."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter
from pydantic import ConfigDict, Field, model_validator

from pt3_perception.core.errors import InputError
from pt3_perception.core.settings.base import Settings

_MAX_CLASS_COUNT = 63  # each is one bit of a label
_MAX_DEFAULT_WORKERS = 8


class Recipe(Settings):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    steps: int = Field(10_000, ge=1)
    """The number of optimizer steps in the whole run."""
    epochs: int | None = Field(None, ge=1)
    """Instead of `steps`: the number of samples to draw per scan or object."""
    minutes: float | None = Field(None, gt=0)
    """The wall-clock length of the run, with loading; the learning rate follows the clock.
    `steps` or `epochs`, if also given, can end it earlier."""
    batch: int = Field(1, ge=1)
    """Samples per step, shared among the processes of `torchrun`."""
    micro_batch: int = Field(64, ge=1, le=128)
    """Maximum samples in one forward pass of a compact or large segmenter or detector."""
    workers: int | None = Field(None, ge=0)
    """Processes that draw and augment samples; by default none on a CPU, and up to 8 on a GPU."""
    cache: Path | None = None
    """A directory that keeps the leveled scans for other runs; by default a temporary one."""
    rate: float | None = Field(None, gt=0, le=1)
    """The peak learning rate; 3e-3, or 1e-3 with `start`."""
    optimizer: Literal["muon", "adamw", "sgd"] = "muon"
    """`muon` holds its rate and then lowers it; `adamw` follows one cycle, `sgd` a cosine."""
    warm_up: float = Field(0.04, gt=0, lt=1)
    """For `adamw`: the fraction of the run in which the rate rises."""
    weight_decay: float = Field(0.01, ge=0)
    """For `adamw` and `sgd`."""
    beta2: float = Field(0.999, gt=0, lt=1)
    """For `adamw`."""
    clip: float = Field(5.0, gt=0)
    """Maximum gradient L2 norm."""
    block_rate: float = Field(1.0, gt=0)
    """For `adamw`: the rate of PTv3's blocks, as a fraction of `rate`."""
    mixed_precision: bool = False
    """Multiply in bfloat16. Intended for a GPU, and for RangeViT on a CPU with bfloat16."""
    start: str | None = None
    """Weights to fine-tune: `default`, a published name or a file. Otherwise they start random."""
    size: Literal["compact", "large", "paper"] = "compact"
    """`large` is a wider and deeper segmenter or detector, to serve as a `teacher`. `paper` is
    the paper's network, with its input, augmentation and loss."""
    architecture: Literal["ptv3", "largekernel3d", "rangevit"] | None = None
    """The architecture of a new segmenter; by default ptv3."""
    encoder: str | None = None
    """RangeViT's starting encoder: a ViT or DINOv2 on the model hub or in a directory, or `random`.
    By default facebook/dinov2-small. It is trained only with `size: paper`."""
    kernel: int | None = Field(None, ge=3, le=17)
    """The size of the compact LargeKernel3D's large kernels, which is odd; by default 7."""
    cross_attention: Literal["geometric", "plain"] | None = None
    """The cross-attention of a new registrar; by default FLAT's geometric one."""
    classes: Annotated[dict[str, int | list[int]] | None, Parameter(parse=False)] = Field(
        None, max_length=_MAX_CLASS_COUNT
    )
    """Your own point classes, each with its id or ids in the label files."""
    ignore: list[int] = Field(default_factory=list)
    """With `classes`: the ids that mean "unlabeled"."""
    ground: list[str] = Field(default_factory=list)
    """With `classes`: those that a robot can stand on."""
    movable: list[str] = Field(default_factory=list)
    """With `classes`: those that can move, which the localizer excludes."""
    class_aliases: Annotated[dict[str, str], Parameter(parse=False)] = Field(default_factory=dict)
    """With `start`: the class of those weights that each of your classes is initialized from."""
    box_classes: list[str] | None = None
    """Your own box classes. A box of any other class is neither object nor background."""
    crops: Path | None = None
    """An index of objects to paste into the scans."""
    leave_out: list[str] = Field(default_factory=list)
    """Places whose scans and crops are kept for validation."""
    simulated_fraction: float = Field(0.2, gt=0, lt=1)
    """The fraction of a segmenter's or detector's draws that are simulated, given both kinds."""
    teacher: str | None = None
    """Weights to distill: they run on each augmented batch, and also supervise what has no
    labels or boxes."""
    label_teacher: str | None = None
    """Segmenter weights that label the scans that have no labels."""
    box_teacher: str | None = None
    """Detector weights that add boxes in unannotated regions, if the point labels agree. For the
    classifier, their false positives are background."""
    topic: str | None = None
    """For a bag: its PointCloud2 topic, if it has several."""
    seed: int = Field(0, ge=0)
    """The seed of every random generator."""
    device: str = "auto"
    """`cpu`, `cuda` or `cuda:N`."""
    terms: str = "those of its training data"
    """The license terms to store in the weights."""

    @property
    def label_set(self) -> dict[str, tuple[int, ...]] | None:
        """`classes`, and `ignore` under the empty name. As in the label files, -1 becomes 65535."""
        if not self.classes:
            return None
        ids_by_name = self.classes | {"": self.ignore}
        id_lists = {
            name: [ids] if isinstance(ids, int) else ids for name, ids in ids_by_name.items()
        }
        return {name: tuple(label_id % 2**16 for label_id in ids) for name, ids in id_lists.items()}

    @property
    def max_steps(self) -> int | None:
        """None if only `minutes` ends the run."""
        return None if self.minutes and "steps" not in self.model_fields_set else self.steps

    def count_workers(self, device_type: str) -> int:
        if self.workers is not None:
            return self.workers
        return 0 if device_type == "cpu" else min(_MAX_DEFAULT_WORKERS, (os.cpu_count() or 1) - 1)

    @model_validator(mode="after")
    def _validate_fields(self) -> Recipe:
        for class_ids in (*(self.classes or {}).values(), self.ignore):
            for label_id in [class_ids] if isinstance(class_ids, int) else class_ids:
                if not -1 <= label_id < 2**16:
                    raise ValueError(f"a label id must be from -1 to 65535, got {label_id}")
        ids = [label_id for class_ids in (self.label_set or {}).values() for label_id in class_ids]
        for duplicate_id in (label_id for label_id in ids if ids.count(label_id) > 1):
            raise ValueError(f"the label id {duplicate_id} is listed twice")
        for name in {*self.ground, *self.movable} - set(self.classes or ()):
            raise ValueError(f"{name} is in `ground` or `movable`, but not in `classes`")
        if self.kernel and self.kernel % 2 == 0:
            raise ValueError(f"`kernel` must be odd, got {self.kernel}")
        for name in self.class_aliases.keys() - {*(self.classes or ()), *(self.box_classes or ())}:
            raise ValueError(f"{name} is in `class_aliases`, but not in `classes` or `box_classes`")
        if self.class_aliases and not self.start:
            raise ValueError("`class_aliases` requires `start`")
        if self.ignore and not self.classes:
            raise ValueError("`ignore` requires `classes`")
        return self

    def validate_for_network(self, network: str) -> None:
        """Raise InputError for an option that `network` would ignore."""
        is_new = not self.start and self.size != "paper"
        is_rangevit = not self.start and self.architecture == "rangevit"
        is_largekernel = network == "detector" or self.architecture == "largekernel3d"
        applicability = {
            "architecture": (
                (is_new or is_rangevit) and network == "segmenter",
                "a new compact segmenter, or a new RangeViT",
            ),
            "encoder": (is_rangevit, "a new segmenter with --architecture rangevit"),
            "kernel": (
                is_new and is_largekernel,
                "a new compact detector, or --architecture largekernel3d",
            ),
            "cross_attention": (is_new and network == "registrar", "a new registrar"),
            "classes": (network == "segmenter", "the segmenter"),
            "box_classes": (network == "detector", "the detector"),
            "box_teacher": (
                network in ("detector", "classifier"),
                "the detector or the classifier",
            ),
            "teacher": (network in ("segmenter", "detector"), "a segmenter or a detector"),
            "label_teacher": (
                network in ("segmenter", "detector", "classifier"),
                "a segmenter, detector or classifier",
            ),
            "mixed_precision": (network != "registrar", "any network but the registrar"),
        }
        has_large_size = network in ("segmenter", "detector") and not self.start
        if self.size == "large" and not (has_large_size and self.architecture in (None, "ptv3")):
            raise InputError("--size large is for a new PTv3 segmenter or a new detector")
        for name, (is_applicable, description) in applicability.items():
            if getattr(self, name) and not is_applicable:
                raise InputError(f"--{name.replace('_', '-')} is for {description}")
