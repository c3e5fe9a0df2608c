"""`pt3 simulate`."""

from __future__ import annotations

from collections import deque
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from pt3_perception.cli.terminal import NonNegativeInt, PositiveFloat, PositiveInt, show_progress
from pt3_perception.core.errors import InputError
from pt3_perception.simulation.sensor import Place, Sensor


def simulate(
    *,
    out: Path,
    scans: PositiveInt = 100,
    speed: PositiveFloat = 6.0,
    seed: NonNegativeInt = 0,
    place: Place = "street",
    streets: PositiveInt | None = None,
    sites: PositiveInt | None = None,
    objects: PositiveInt | None = None,
    obstacles: Annotated[tuple[Path, ...], Parameter(consume_multiple=True)] = (),
    sensor: Sensor | None = None,
) -> None:
    """Simulate a drive, as a bag with ground-truth labels, boxes and poses; or a training set.

    Args:
        out: The output directory.
        scans: The number of scans in the drive.
        speed: Meters per second.
        seed: The random seed of the scene and its traffic.
        place: The world to drive through. A loop ends 20 m past its start.
        streets: Write a training set in place of a drive: eight scans from each of this many
            scenes, on and off the road, with varied sensors.
        sites: Write a training set for the registrar: four traversals, driven or handheld, of each
            of this many streets, campuses and buildings with several floors.
        objects: Write single objects in place of a drive: this many views of vehicles, with parts
            and normals, and a fifth as many meshes.
        obstacles: Files from `pt3 shapes`, or any meshes in meters, to put beside the drive.
        sensor: The drive's LiDAR.
    """
    from pt3_perception.simulation import export, specimens, traversals
    from pt3_perception.simulation.drive import simulate_drive
    from pt3_perception.single_object.shape_model import read_shape

    if sum(map(bool, (streets, sites, objects, sensor or obstacles or place != "street"))) > 1:
        raise InputError(
            "--streets, --sites and --objects cannot be combined with each other, "
            "or with --sensor, --place or --obstacles"
        )
    if objects:
        deque(
            show_progress(specimens.write_object_dataset(out, objects, seed), objects, "objects"), 0
        )
        print(f"Views: {out / 'views'}\nMeshes: {out / 'meshes'}")
        return
    if sites:
        deque(show_progress(traversals.write_traversals(out, sites, seed), sites, "sites"), 0)
    elif streets:
        deque(show_progress(export.write_training_set(out, streets, seed), streets, "streets"), 0)
    else:
        sensor, shapes = sensor or Sensor(), [read_shape(path, 64, 32) for path in obstacles]
        frames = simulate_drive(scans, seed, sensor, speed, place, shapes)
        deque(show_progress(export.write_drive(out, frames, sensor), scans, "scans"), 0)
        print(f"Bag: {out / 'drive.bag2'}")
    print(f"Index: {out / 'index/simulated.jsonl'}")
