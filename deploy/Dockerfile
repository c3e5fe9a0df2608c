# From the repository's root: docker build --file deploy/Dockerfile --tag pt3 .
# docs/deployment.md explains the arguments.
ARG BASE_IMAGE=ros:jazzy-ros-base
FROM ${BASE_IMAGE}

# package.xml's dependencies that the base image lacks, without RViz; and Triton's compiler.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends \
        gcc libc6-dev python3-dev python3-venv "ros-${ROS_DISTRO}-vision-msgs" \
    && rm -rf /var/lib/apt/lists/*

ARG TORCH_INDEX_URL=""
ARG KERNEL_CPU=""
ARG KERNEL_CPU_FEATURES=""
ENV KERNEL_CPU=${KERNEL_CPU} KERNEL_CPU_FEATURES=${KERNEL_CPU_FEATURES}
RUN --mount=type=bind,target=/source /ros_entrypoint.sh /source/deploy/install.sh /opt/pt3 \
    && install --directory --mode 1777 /var/lib/pt3

# A volume here keeps the caches and the last pose. It starts without one too.
ENV HOME=/var/lib/pt3
USER 1000:1000
# `ros2 launch` stops its nodes on SIGINT, but not on SIGTERM.
STOPSIGNAL SIGINT
ENTRYPOINT ["/opt/pt3/entrypoint.sh"]
CMD ["ros2", "launch", "pt3_perception", "perception.launch.py"]
