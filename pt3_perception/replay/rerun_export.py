"""Exports a run as a Rerun recording, with a blueprint of the scene, the plots and the log."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import rerun as rr
import rerun.blueprint as rrb

from pt3_perception.core.arrays import Array
from pt3_perception.core.poses import invert_transform, make_yaw_transform, transform_points
from pt3_perception.core.results import UNLABELED
from pt3_perception.core.terrain import FREE, OCCUPIED, OccupancyGrid
from pt3_perception.evaluation.reporting.run_report import make_run_report
from pt3_perception.io.datasets.index import Box
from pt3_perception.io.results import run_files
from pt3_perception.io.results.scan_record import ScanRecord
from pt3_perception.io.ros.messages import get_class_colors
from pt3_perception.report.content import LEVEL_NAMES

_SENSOR, _MAP, _VIEWPOINT = "world/sensor", "world/map", "world/viewpoint"
"""The viewpoint moves with the sensor, and keeps the world's upright axes."""
_FREE_COLOR, _OCCUPIED_COLOR, _UNKNOWN_COLOR = (22, 70, 52), (150, 55, 55), (27, 30, 37)
_GRID_DEPTH = 0.3  # meters below the ground, so that the grid does not cover the ground's points


def export_run(run_directory: Path, output_path: Path) -> Iterator[None]:
    """Yields after each scan. Rerun's `world` is the odometry frame, which is continuous."""
    with rr.RecordingStream("pt3_perception") as stream:
        stream.save(output_path)
        stream.log("world", rr.ViewCoordinates.RIGHT_HAND_Z_UP, static=True)
        stream.log(_VIEWPOINT, rr.ViewCoordinates.RIGHT_HAND_Z_UP, static=True)
        _log_verdict(stream, run_directory)
        map_logger = _MapLogger(stream, run_files.read_map_points(run_directory))
        class_names: tuple[str, ...] = ()
        measure_names, positions, state = dict[str, None](), list[Array](), ""
        for scan_index, record in enumerate(run_files.read_run(run_directory)):
            stream.set_time("scan", sequence=scan_index)
            if record.stamp_ns is not None:
                stream.set_time("stamp", timestamp=np.datetime64(record.stamp_ns, "ns"))
            if record.labels and record.labels.class_names != class_names:
                class_names = record.labels.class_names
                colors = _get_rgba_colors(class_names)
                annotations = list(zip(range(len(colors)), class_names, colors, strict=True))
                stream.log(f"{_SENSOR}/points", rr.AnnotationContext(annotations), static=True)
            if (odometry := record.odometry) is not None:
                positions.append(odometry[:3, 3])
                stream.log(_SENSOR, _make_transform(odometry))
                stream.log(_VIEWPOINT, rr.Transform3D(translation=odometry[:3, 3]))
                if record.pose is not None:
                    map_logger.log_pose(odometry @ invert_transform(record.pose))
            _log_scene(stream, record)
            measure_names |= dict.fromkeys(record.measures)
            for name in measure_names:  # a NaN interrupts the line
                stream.log(["measures", name], rr.Scalars(record.measures.get(name, np.nan)))
            if record.state not in ("", state):
                state = record.state
                stream.log("log", rr.TextLog(f"localizer: {state}", level=rr.TextLogLevel.INFO))
            for problem in dict.fromkeys(record.problems):
                stream.log("log", rr.TextLog(problem, level=rr.TextLogLevel.WARN))
            yield
        path = rr.LineStrips3D([np.reshape(positions, (-1, 3))], colors=0xFFFFFFFF)
        stream.log("world/path", path, static=True)
        stream.send_blueprint(_make_blueprint(measure_names))


def _make_blueprint(measure_names: Iterable[str]) -> rrb.Blueprint:
    scene = rrb.Spatial3DView(
        name="scene",
        origin=_VIEWPOINT,
        contents="/world/**",
        background=(11, 13, 16),
        line_grid=False,
        eye_controls=rrb.EyeControls3D(position=(-26, -7, 22), look_target=(4, 0, 0)),
    )
    plots = [
        rrb.TimeSeriesView(
            name=name,
            origin=rr.new_entity_path(["measures", name]),
            plot_legend=rrb.PlotLegend(visible=False),
        )
        for name in measure_names
    ]
    texts = rrb.Horizontal(
        rrb.TextDocumentView(name="verdict", origin="verdict"),
        rrb.TextLogView(name="log", origin="log"),
    )
    return rrb.Blueprint(
        rrb.Horizontal(
            rrb.Vertical(scene, texts, row_shares=[3, 1]),
            rrb.Grid(*plots, grid_columns=2),
            column_shares=[2, 1],
        ),
        rrb.BlueprintPanel(state="collapsed"),
        rrb.SelectionPanel(state="collapsed"),
        rrb.TimePanel(state="collapsed", timeline="scan", fps=10),
    )


def _log_verdict(stream: rr.RecordingStream, run_directory: Path) -> None:
    verdict = make_run_report(run_files.read_summary(run_directory)).verdict
    lines = [(verdict.level, verdict.headline), *(finding[:2] for finding in verdict.findings)]
    text = "\n".join(f"{LEVEL_NAMES[level]}: {line}" for level, line in lines)
    text = text.encode(errors="replace").decode()  # a path may hold undecodable bytes
    stream.log("verdict", rr.TextDocument(text, media_type=rr.MediaType.TEXT), static=True)


def _make_transform(pose: Array) -> rr.Transform3D:
    return rr.Transform3D(translation=pose[:3, 3], mat3x3=pose[:3, :3])


class _MapLogger:
    """Logs the map with its first pose, before which its position in the world is unknown."""

    def __init__(self, stream: rr.RecordingStream, points: Array | None) -> None:
        self._stream, self._pending_points = stream, points
        # The points are logged about their mean, since float32 cannot hold UTM coordinates.
        self._center = np.zeros(3) if points is None else points.mean(axis=0, dtype=float)

    def log_pose(self, odom_from_map: Array) -> None:
        self._stream.log(_MAP, _make_transform(odom_from_map @ make_yaw_transform(0, self._center)))
        if self._pending_points is not None:
            xyz, self._pending_points = self._pending_points - self._center, None
            radius = rr.Radius.ui_points(0.5)
            self._stream.log(_MAP, rr.Points3D(xyz, colors=0x4A525EFF, radii=radius))


def _get_rgba_colors(class_names: Sequence[str]) -> list[int]:
    return [rgb << 8 | 0xFF for rgb in get_class_colors(class_names)]


def _log_scene(stream: rr.RecordingStream, record: ScanRecord) -> None:
    """Every entity is logged for every scan, so that no earlier scan's content remains."""
    scene, labels = record.scene, record.labels
    xyz = moving_xyz = np.empty((0, 3))
    ids = np.empty(0, np.uint8)
    if labels and record.xyz is not None:
        is_labeled = labels.ids != UNLABELED
        xyz, ids = record.xyz[is_labeled], labels.ids[is_labeled]
        moving_xyz = moving_xyz if labels.moving is None else record.xyz[labels.moving]
    drop_xyz = scene.negative_obstacles
    if scene.grid:  # it would hide the points below it, so they are drawn at ground level
        up, origin = scene.grid.scan_from_grid[:3, 2:].T
        drop_xyz = drop_xyz - np.outer((drop_xyz - origin) @ up, up)
    small, large = (rr.Radius.ui_points(radius) for radius in (1.0, 2.0))
    entities: dict[str, rr.AsComponents] = {
        "points": rr.Points3D(xyz, class_ids=ids, show_labels=False, radii=small),
        "moving": rr.Points3D(moving_xyz, colors=0xFFE84AFF, radii=large),
        "boxes": _make_boxes(record.boxes or [], shows_labels=True),
        "unknown_boxes": _make_boxes(scene.unknown_boxes, 0x8F98A5FF),
        "predicted_boxes": _make_boxes(scene.predicted_boxes, 0xC9B8FFFF),
        "negative_obstacles": rr.Points3D(drop_xyz, colors=0xFF3DF2FF, radii=large),
        "blocked_sectors": rr.LineStrips3D(list(scene.blocked_sectors), colors=0xFF7A1AFF),
        "occupancy_grid": _make_grid(scene.grid) if scene.grid else rr.Clear(recursive=False),
    }
    for name, entity in entities.items():
        stream.log(f"{_SENSOR}/{name}", entity)


def _make_boxes(boxes: Sequence[Box], color: int = 0, *, shows_labels: bool = False) -> rr.Boxes3D:
    """With no RGBA `color`, each box has that of its class."""
    quaternions = [(0, 0, np.sin(box.yaw / 2), np.cos(box.yaw / 2)) for box in boxes]
    return rr.Boxes3D(
        centers=np.reshape([box.center for box in boxes], (-1, 3)),
        sizes=np.reshape([box.size for box in boxes], (-1, 3)),
        quaternions=np.reshape(quaternions, (-1, 4)),
        labels=[f"{box.name} {box.track}" for box in boxes],
        show_labels=shows_labels,
        colors=color or np.array(_get_rgba_colors([box.name for box in boxes]), np.uint32),
    )


def _make_grid(grid: OccupancyGrid) -> rr.Mesh3D:
    """A textured square, whose texture's rows and columns are the grid's."""
    texture = np.full((*grid.values.shape, 3), _UNKNOWN_COLOR, np.uint8)
    texture[grid.values == FREE], texture[grid.values == OCCUPIED] = _FREE_COLOR, _OCCUPIED_COLOR
    corners = np.array([(0, 0), (1, 0), (1, 1), (0, 1)], float)
    xy = corners * grid.values.shape[::-1] * grid.resolution
    vertices = np.column_stack([xy, np.full(len(xy), -_GRID_DEPTH)])
    return rr.Mesh3D(
        vertex_positions=transform_points(grid.scan_from_grid, vertices),
        triangle_indices=[(0, 1, 2), (0, 2, 3)],
        vertex_texcoords=corners,
        albedo_texture=texture,
    )
