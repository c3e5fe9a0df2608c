"""Strapdown integration of angular velocity and acceleration samples."""

from __future__ import annotations

import numpy as np

from pt3_perception.core.arrays import Array
from pt3_perception.localization.registration.surfels import Vector, rotate_vector
from pt3_perception.ops.jit import inlined, kernel
from pt3_perception.ops.rotations import rotate_columns

_VELOCITY_COLUMN = 3


@inlined
def _interpolate_sample(
    sample_times: Array, samples: Array, following: int, time: float, bias: Array
) -> Vector:
    """`samples` at `time`, less `bias`. `following` is the index of the next later sample."""
    first, second = max(following - 1, 0), min(following, len(sample_times) - 1)
    interval = sample_times[second] - sample_times[first]
    fraction = (time - sample_times[first]) / interval if interval > 0 else 0.0
    return (
        (1 - fraction) * samples[first, 0] + fraction * samples[second, 0] - bias[0],
        (1 - fraction) * samples[first, 1] + fraction * samples[second, 1] - bias[1],
        (1 - fraction) * samples[first, 2] + fraction * samples[second, 2] - bias[2],
    )


@kernel
def integrate_samples(
    pose: Array,
    velocity: Array,
    gyro_bias: Array,
    accelerometer_bias: Array,
    gravity: Array,
    imu_position: Array,
    sample_times: Array,
    rates: Array,
    accelerations: Array,
    times: Array,
) -> tuple[Array, Array, Array]:
    """Integrate from `times[0]` through the rest of `times`, forward or backward.

    Samples are interpolated linearly, and the first and last are held. If `accelerations` is
    empty, the velocity is constant in the sensor's frame.

    Args:
        pose: The sensor's 4x4 pose at `times[0]`.
        velocity: (3,) of the IMU (m/s), in the world's axes.
        gyro_bias: (3,) rad/s.
        accelerometer_bias: (3,) m/s².
        gravity: (3,) m/s², in the world's axes.
        imu_position: (3,) m, in the sensor's frame.
        sample_times: (N,) increasing seconds, N >= 1.
        rates: (N, 3) rad/s.
        accelerations: (N, 3) or (0, 3) specific force, m/s².
        times: (K,) monotonic seconds.

    Returns:
        The (K, 4, 4) poses, the last velocity, and the 9x9 Jacobian of the last position, rotation
        and velocity by the first rotation and by offsets of `rates` and `accelerations`.
    """
    poses, state, jacobian = np.zeros((len(times), 4, 4)), np.empty((3, 4)), np.zeros((9, 9))
    position, has_accelerometer = np.empty(3), len(accelerations) > 0
    lever = rotate_vector(pose, imu_position[0], imu_position[1], imu_position[2])
    for row in range(3):
        position[row], jacobian[3 + row, row] = pose[row, 3] + lever[row], 1
        for column in range(4):
            state[row, column] = pose[row, column] if column < 3 else velocity[row]
    time, following, column_count = times[0], 0, 3 if has_accelerometer else 4
    for k, end in enumerate(times):
        while time != end:
            if end > time:
                while following < len(sample_times) and sample_times[following] <= time:
                    following += 1
                is_last = following == len(sample_times)
                step_end = end if is_last else min(end, sample_times[following])
            else:
                while following < len(sample_times) and sample_times[following] < time:
                    following += 1
                while following and sample_times[following - 1] >= time:
                    following -= 1
                step_end = max(end, sample_times[following - 1]) if following else end
            step, center, time = step_end - time, (time + step_end) / 2, step_end
            x, y, z = _interpolate_sample(sample_times, rates, following, center, gyro_bias)
            x, y, z = rotate_vector(state, x * step / 2, y * step / 2, z * step / 2)
            rotate_columns(state, x, y, z, column_count)
            force = 0.0, 0.0, 0.0
            if has_accelerometer:
                a, b, c = _interpolate_sample(
                    sample_times, accelerations, following, center, accelerometer_bias
                )
                force = rotate_vector(state, a, b, c)
            for row in range(3):
                change = step * (force[row] + gravity[row]) * has_accelerometer
                position[row] += step * (state[row, _VELOCITY_COLUMN] + change / 2)
                state[row, _VELOCITY_COLUMN] += change
                second, third = (row + 1) % 3, (row + 2) % 3
                for column in range(9):
                    change = force[third] * jacobian[3 + second, column]
                    change -= force[second] * jacobian[3 + third, column]
                    if column >= 6 and has_accelerometer:
                        change += state[row, column - 6]
                    jacobian[row, column] += step * (jacobian[6 + row, column] + step * change / 2)
                    jacobian[6 + row, column] += step * change
            for row in range(3):
                for column in range(3):
                    jacobian[3 + row, 3 + column] += step * state[row, column]
            rotate_columns(state, x, y, z, column_count)
        lever = rotate_vector(state, imu_position[0], imu_position[1], imu_position[2])
        poses[k, 3, 3] = 1
        for row in range(3):
            for column in range(4):
                poses[k, row, column] = (
                    state[row, column] if column < 3 else position[row] - lever[row]
                )
    return poses, state[:, _VELOCITY_COLUMN].copy(), jacobian
