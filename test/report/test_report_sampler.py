"""The report has a bounded size, whatever the scan count."""

import numpy as np
from synthetic_runs import make_box, read_page_data

from pt3_perception.core.terrain import OccupancyGrid
from pt3_perception.io.results.scan_record import PointLabels, ScanRecord
from pt3_perception.io.results.scene import Scene
from pt3_perception.report.content import TRUTH, Report, Verdict
from pt3_perception.report.frames import BoxMatches, ReferenceOverlay
from pt3_perception.report.page import write_report
from pt3_perception.report.plots import draw_map, draw_plot, draw_spans
from pt3_perception.report.sampler import ReportSampler, UniformSampler


def test_one_hour_report_is_under_20_mb_and_keeps_worst_scan(tmp_path, frames):
    """The grid and the map are noise, which compresses worst."""
    frame, sampler, rng = frames[0], ReportSampler(), np.random.default_rng(0)
    boxes = [make_box(index, track=index) for index in range(40)]
    labels = PointLabels(frame.labels, ("a",) * 9)
    record = ScanRecord(0, "", frame.scan.xyz, labels, boxes, odometry=np.eye(4), pose=np.eye(4))
    grid = OccupancyGrid(rng.choice(np.int8([-1, 0, 100]), (500, 500)), 0.1, np.eye(4))
    record.scene = Scene(grid, unknown_boxes=boxes)
    overlay = ReferenceOverlay(frame.labels > 3, boxes, BoxMatches([False] * 40, [False] * 40))
    for index, row in enumerate(rng.random((36_000, 9)).tolist()):
        row[0] += index == 23_456
        sampler.add(record, dict(zip("abcdefghi", row, strict=True)), overlay)
    map_points, path = rng.uniform(-40, 40, (300_000, 3)), tmp_path / "report.html"
    verdict = Verdict("good", "")
    write_report(Report("", verdict, sampler=sampler, reference=TRUTH, map_points=map_points), path)
    assert path.stat().st_size < 20e6
    indices = [frame["index"] for frame in read_page_data(path)["frames"]]
    assert len(indices) < len(sampler.frames)
    assert 23_456 in indices
    assert np.diff([0, *indices, 36_000]).max() <= 2048


def test_plot_distinguishes_missing_values_from_zeros():
    plot = draw_plot([0, 2, np.nan, 0], 5)
    assert (plot.maximum, plot.line.count("M")) == (2, 2)
    assert plot.gaps == "M0.4000 0H0.6000V1H0.4000ZM0.8000 0H1.0000V1H0.8000Z"
    assert not draw_plot([0, 0], 2).gaps


def test_one_scan_without_a_pose_is_marked_in_a_long_run():
    has_pose = np.arange(36_000) != 20_001
    assert draw_spans(~has_pose) == "M0.5550 0H0.5575V1H0.5550Z"
    scan_indices = np.arange(0, 36_000, 16)
    image = draw_map(None, np.column_stack([scan_indices] * 3) * (1, 1, 0), has_pose)
    assert (image.gaps.count("M"), image.path.count("M")) == (1, len(scan_indices) - 2)


def test_uniform_sampler_is_bounded_and_evenly_spaced():
    sampler = UniformSampler(8)
    for index in range(1000):
        if sampler.accept_next():
            sampler.items.append(index)
    assert sampler.items == list(range(0, 1000, 256))
