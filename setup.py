"""Installs with pip, and with colcon as an ament_python package."""

from pathlib import Path
from xml.etree import ElementTree as ET

from setuptools import find_namespace_packages, setup

NAME = "pt3_perception"
ABOUT = ET.parse("package.xml").getroot()
NODES = ("perception", "segmenter", "detector", "localizer", "player")
SPCONV = "spconv>=2.3.8; python_version < '3.14'"  # it has no later build

setup(
    name=NAME,
    version=ABOUT.findtext("version"),
    description=ABOUT.findtext("description"),
    license=" AND ".join(str(licence.text) for licence in ABOUT.findall("license")),
    python_requires=">=3.10",
    packages=find_namespace_packages(include=[NAME, f"{NAME}.*"], exclude=["*.__pycache__"]),
    package_data={"": ["py.typed", "*.safetensors", "*.md", "*.html", "*.js"]},
    data_files=[
        ("share/ament_index/resource_index/packages", [f"resource/{NAME}"]),
        (f"share/{NAME}", ["package.xml"]),
        *(
            (f"share/{NAME}/{directory}", sorted(map(str, Path(directory).glob("*.*"))))
            for directory in ("launch", "config", "rviz")
        ),
    ],
    install_requires=[
        "cyclopts>=4",
        "huggingface_hub>=0.23",
        "jinja2>=3.1",
        "laspy>=2.5",
        "lazrs>=0.6; python_version < '3.15'",  # it has no later wheel, and its source needs Rust
        "lz4>=4",
        "mcap>=1.2",
        "numba>=0.60,<0.69",  # ops/cpu uses its internals: see test/test_dependencies.py
        "numpy>=1.24",
        "pillow>=9",
        "platformdirs>=3",
        "pydantic>=2.7",
        "pypcd4>=1.4",
        "pyproj>=3.4",
        "rich>=13",
        "rosbags>=0.11",
        "ruamel.yaml>=0.18",
        "safetensors>=0.4",
        "scipy>=1.11",
        "torch>=2.6",
        "trimesh>=4.6",
        "zstandard>=0.20",
    ],
    extras_require={
        "ray": ["ray>=2.30"],
        "rerun": ["rerun-sdk>=0.47"],
        "spconv": ["spconv>=2.3.8"],
        "peers": [
            "kiss-icp>=1.3",
            "kiss-matcher>=1.0",
            "pypatchworkpp>=1.4; python_version < '3.14'",
            "small_gicp>=1.0.1",
            "spconv-triton>=1.0",
            SPCONV,
        ],
        "test": [
            "evo",
            "hypothesis",
            "import-linter",
            "motmetrics",
            "mypy",
            "pytest",
            "pytest-xdist",
            "psutil",
            "ray>=2.30; python_version < '3.15'",
            "rerun-sdk>=0.47",
            "ruff",
            "scikit-learn",
            "transformers",
            "mcap-ros2-support",
            # What nuscenes-devkit imports; the Makefile installs it without its pin on NumPy 1.
            "cachetools",
            "opencv-python-headless",
            "pyquaternion",
            "playwright",
            "setuptools>=70.1",
            "shapely",
            SPCONV,
            "triton",
        ],
    },
    entry_points={
        "console_scripts": [
            f"pt3 = {NAME}.cli.main:start",
            *(f"{node} = {NAME}.nodes.main:{node}" for node in NODES),
        ]
    },
    zip_safe=False,
)
