"""`pt3 classify`."""

from __future__ import annotations

import sys
from pathlib import Path

from pt3_perception.core.errors import InputError


def classify(file: Path, /, *files: Path, weights: str = "default") -> None:
    """Classify objects: print a line of path, class and score for each file.

    Args:
        file: A cloud or a mesh of one object, in meters with z up.
        files: More files. An unreadable one is reported, and the exit status is then 2.
        weights: A file from `pt3 train classifier`.
    """
    from pt3_perception.io.datasets.objects import read_object_geometry
    from pt3_perception.single_object.object_networks import Classifier

    classifier, has_failures = Classifier.load(weights), False
    for path in (file, *files):
        try:
            class_name, score = classifier(read_object_geometry(path).as_points().xyz)
            print(f"{path}\t{class_name}\t{score:.3f}")
        except InputError as error:
            print(f"pt3: {'' if str(path) in str(error) else f'{path}: '}{error}", file=sys.stderr)
            has_failures = True
    if has_failures:
        sys.exit(2)
