"""Draw a scan's labels and boxes from above: `python scripts/picture.py SCAN PICTURE.png`."""

import sys

import numpy as np
from matplotlib import pyplot as plt
from matplotlib.patches import Patch, Rectangle

import pt3_perception as pt3
from pt3_perception.io.ros.messages import get_class_colors

scan = next(pt3.read_scans(sys.argv[1]))
labels, boxes = pt3.Segmenter.load()(scan), pt3.Detector.load()(scan)
palette = np.array([f"#{color:06x}" for color in get_class_colors(labels.class_names)])
indices = np.flatnonzero(labels.ids != 255)
indices = indices[np.argsort(scan.xyz[indices, 2])]

plt.style.use("dark_background")
figure, axes = plt.subplots(figsize=(10, 6), layout="constrained")
axes.scatter(
    scan.xyz[indices, 0], scan.xyz[indices, 1], c=palette[labels.ids[indices]], s=1, linewidths=0
)
for (x, y, _), (length, width, _), yaw in zip(boxes.center, boxes.size, boxes.yaw, strict=True):
    corner, angle = (x - length / 2, y - width / 2), np.degrees(yaw)
    axes.add_patch(
        Rectangle(
            corner, length, width, angle=angle, rotation_point="center", fill=False, color="white"
        )
    )
legend_handles = [
    Patch(color=color, label=name) for color, name in zip(palette, labels.class_names, strict=True)
]
figure.legend(
    handles=legend_handles,
    loc="outside lower center",
    ncols=len(legend_handles),
    frameon=False,
    fontsize=8,
)
axes.set(xlim=(-35, 35), ylim=(-20, 20), aspect="equal")
axes.set_axis_off()
figure.savefig(sys.argv[2], dpi=100)
