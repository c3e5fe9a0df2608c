#!/bin/bash
# Runs a command in the environment that install.sh has built beside this file.
set -e

prefix=$(dirname "$(realpath "$0")")
source "$prefix/install/setup.bash"
export PATH="$prefix/venv/bin:$PATH"
# The same lines go to stdout. ROS does not start if it cannot create this directory.
export ROS_LOG_DIR="${ROS_LOG_DIR:-/tmp/ros-log}"
# Numba takes an empty NUMBA_CPU_NAME as a name, so an image cannot set it conditionally.
if [ -n "${KERNEL_CPU:-}" ]; then
    export NUMBA_CPU_NAME="$KERNEL_CPU" NUMBA_CPU_FEATURES="${KERNEL_CPU_FEATURES:-}"
fi
exec "$@"
