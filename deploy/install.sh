#!/bin/bash
# Usage: install.sh PREFIX, with ROS sourced. Installs this checkout and compiles its kernels.
# TORCH_INDEX_URL selects another build of torch, such as the much smaller one for CPUs.
set -euo pipefail

source_directory=$(realpath "$(dirname "$0")/..")
prefix=$(realpath --canonicalize-missing "${1:?usage: install.sh PREFIX}")
build_directory=$(mktemp --directory)
trap 'rm -rf "$build_directory"' EXIT
cd "$build_directory"

python3 -m venv --system-site-packages "$prefix/venv"
pip=("$prefix/venv/bin/python" -m pip install --no-cache-dir)
if [ -n "${TORCH_INDEX_URL:-}" ]; then
    "${pip[@]}" --index-url "$TORCH_INDEX_URL" torch
fi
# pip builds in the source tree, which may be read-only.
mkdir source
tar --directory "$source_directory" --exclude __pycache__ --create \
    pt3_perception config launch resource rviz LICENSE MANIFEST.in package.xml pyproject.toml \
    setup.cfg setup.py | tar --directory source --extract
# NumPy stays at the major version that ROS was built against.
"${pip[@]}" 'numpy<2' 'setuptools<80' 'packaging>=24' ./source
"$prefix/venv/bin/python" -m colcon build --base-paths source --install-base "$prefix/install"
install "$source_directory/deploy/entrypoint.sh" "$prefix/entrypoint.sh"

# The kernels are cached inside the installed package. These runs call those that the nodes do.
pt3=("$prefix/entrypoint.sh" env -u NUMBA_CACHE_DIR XDG_CACHE_HOME="$build_directory" pt3)
"${pt3[@]}" simulate --scans 20 --sensor.turning --out drive
"${pt3[@]}" map drive/drive.bag2 --out map.pcd
"${pt3[@]}" run drive/drive.bag2 --out without_map
"${pt3[@]}" run drive/drive.bag2 --map map.pcd --out with_map
