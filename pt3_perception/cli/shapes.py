"""`pt3 shapes`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Literal

from cyclopts import App

from pt3_perception.cli.terminal import NonNegativeInt, PositiveFloat, reserve_outputs
from pt3_perception.core.errors import InputError

if TYPE_CHECKING:
    from pt3_perception.ops.shape_voxelization import Shape

shapes = App(name="shapes", help="Generate or upsample voxel shapes.")


@shapes.command
def generate(
    *,
    out: Path,
    kind: str | None = None,
    seed: NonNegativeInt = 0,
    temperature: PositiveFloat = 0.8,
    side: Literal[8, 16, 32, 64] = 64,
    weights: str = "default",
) -> None:
    """Generate a new voxel shape.

    Args:
        out: A new PLY file for the centers of its voxels. A PNG image is written beside it.
        kind: Its class; by default the weights' first, which is car.
        seed: The random seed.
        temperature: Lower is smoother and more typical.
        side: Voxels along each side of its cube.
        weights: A file from `pt3 train shapes`.
    """
    _reserve_shape_outputs(out)
    from pt3_perception.single_object.shape_model import ShapeModel

    model = ShapeModel.load(weights)
    _write_shapes(
        out, model.generate(kind or model.metadata.classes[0], seed, temperature).coarsened(side)
    )


@shapes.command
def upsample(
    file: Path,
    /,
    *,
    out: Path,
    kind: str | None = None,
    side: Literal[8, 16, 32] = 16,
    weights: str = "default",
) -> None:
    """Refine a coarse shape to 64 voxels along each side.

    Args:
        file: The centers of up to 32 voxels along each side; or any cloud or mesh of one object.
        out: A new PLY file for the centers of its voxels. A PNG image is written beside it.
        kind: Its class; by default the one that fits best.
        side: How finely a cloud or a mesh is voxelized first.
        weights: A file from `pt3 train shapes`.
    """
    _reserve_shape_outputs(out)
    from pt3_perception.single_object.shape_model import ShapeModel, read_shape

    model = ShapeModel.load(weights)
    coarse = read_shape(file, model.side // 2, side)
    _write_shapes(out, coarse, model.upsample(coarse, kind))


def _reserve_shape_outputs(out: Path) -> None:
    if out.suffix.lower() != ".ply":
        raise InputError(f"--out must end in .ply, got {out}")
    reserve_outputs(out, out.with_suffix(".png"))


def _write_shapes(out: Path, *shapes: Shape) -> None:
    """Write the last of `shapes` to `out`, and a PNG image of them all next to it."""
    from pt3_perception.io.clouds.shape_files import render_voxels, write_voxels

    write_voxels(out, shapes[-1].xyz, shapes[-1].name)
    render_voxels(*(shape.grid for shape in shapes)).save(out.with_suffix(".png"))
    print(f"{out}: {shapes[-1].grid.sum():,} voxels. Picture: {out.with_suffix('.png')}")
