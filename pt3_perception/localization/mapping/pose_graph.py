"""A graph of 6-DoF poses, optimized by sparse Gauss-Newton.

An error is (6,): a translation and a rotation vector, both along the axes of an edge's first pose.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu
from scipy.spatial.transform import Rotation

from pt3_perception.core.arrays import Array
from pt3_perception.core.poses import invert_transform, make_block_rotation

_MAX_ITERATION_COUNT = 20
_LEAST_SQUARES_ITERATION_COUNT = 2  # before the robust kernel, which would ignore a long loop
_CONVERGENCE_STEP = 1e-3  # m
_CAUCHY_SCALE = 4.0  # standard deviations


class Edge(NamedTuple):
    """A measured transform between two poses."""

    first_index: int
    second_index: int
    first_from_second: Array
    covariance: Array
    """6x6, of the error."""
    is_robust: bool = False
    """Whether it may be an outlier, and so gets a Cauchy kernel."""


def make_covariance(translation_std: float, rotation_std: float) -> Array:
    """The isotropic 6x6 covariance with these standard deviations (m, rad)."""
    return np.diag(np.repeat([translation_std, rotation_std], 3) ** 2)


def rotate_covariance(covariance: Array, rotation: Array) -> Array:
    """The 6x6 `covariance` along other axes, given the 3x3 `rotation` from its own to those."""
    block_rotation = make_block_rotation(rotation)
    return np.asarray(block_rotation @ covariance @ block_rotation.T)


class PoseGraph:
    """(N, 4, 4) `poses` in connected components, each of which has its first pose fixed."""

    def __init__(self, poses: Array, edges: Sequence[Edge] = ()) -> None:
        """`poses` are the initial estimate, which adding `edges` here does not move."""
        self.poses, self._edges = poses.copy(), list(edges)
        self.roots = np.arange(len(poses))
        """The index of the first pose in each pose's component."""
        if edges:
            indices = tuple(np.array([edge[:2] for edge in edges]).T)
            adjacency = sparse.coo_matrix((np.ones(len(edges)), indices), (len(poses),) * 2)
            components = sparse.csgraph.connected_components(adjacency, directed=False)[1]
            self.roots = np.unique(components, return_index=True)[1][components]
        self._factorization: Any = None

    def add_pose(self, pose: Array) -> int:
        """Add a pose as a component of its own, and return its index."""
        self.poses = np.concatenate([self.poses, pose[None]])
        self.roots, self._factorization = np.append(self.roots, len(self.roots)), None
        return len(self.poses) - 1

    def add_edge(self, edge: Edge) -> None:
        """If `edge` connects two components, the later one is moved so that it has no error."""
        self._edges.append(edge)
        first, second = edge[:2]
        if self.roots[first] != self.roots[second]:
            motion = (
                self.poses[first] @ edge.first_from_second @ invert_transform(self.poses[second])
            )
            if self.roots[first] > self.roots[second]:
                first, second, motion = second, first, invert_transform(motion)
            is_moved = self.roots == self.roots[second]
            self.poses[is_moved] = motion @ self.poses[is_moved]
            self.roots[is_moved], self._factorization = self.roots[first], None

    def get_relative_pose(self, first_index: int, second_index: int) -> Array:
        return np.asarray(invert_transform(self.poses[first_index]) @ self.poses[second_index])

    def compute_covariance(self, first_index: int, second_index: int) -> Array:
        """The 6x6 covariance of `get_relative_pose`, for two poses of one component.

        It may omit the edges that were added since `optimize`, which only makes it larger.
        """
        if self._factorization is None:
            self._factorize(self._linearize(is_robust=True)[0])
        jacobian = self._build_jacobian(np.array([first_index]), np.array([second_index])).toarray()
        return np.asarray(jacobian @ self._factorization.solve(jacobian.T))

    def optimize(self) -> None:
        """Minimize the edges' errors, weighted by their covariances."""
        is_free = self.roots != np.arange(len(self.poses))
        for iteration in range(_MAX_ITERATION_COUNT if self._edges else 0):
            is_robust = iteration >= _LEAST_SQUARES_ITERATION_COUNT
            jacobian, residuals = self._linearize(is_robust=is_robust)
            updates = self._factorize(jacobian).solve(-jacobian.T @ residuals).reshape(-1, 6)
            rotations = Rotation.from_rotvec(updates[:, 3:]).as_matrix()
            self.poses[is_free, :3, 3] += updates[:, :3]
            self.poses[is_free, :3, :3] = rotations @ self.poses[is_free, :3, :3]
            if is_robust and np.abs(updates).max() < _CONVERGENCE_STEP:
                break

    def _factorize(self, jacobian: Any) -> Any:
        hessian = (jacobian.T @ jacobian).tocsc()
        self._factorization = splu(hessian, "MMD_AT_PLUS_A", diag_pivot_thresh=0)
        return self._factorization

    def _linearize(self, *, is_robust: bool) -> tuple[Any, Array]:
        """The whitened Jacobian and residuals of all edges."""
        first, second, measured, covariances, may_be_outlier = map(
            np.array, zip(*self._edges, strict=True)
        )
        actual = np.linalg.inv(self.poses[first]) @ self.poses[second]
        rotations = Rotation.from_matrix(actual[:, :3, :3] @ measured[:, :3, :3].swapaxes(1, 2))
        errors = np.hstack([(actual - measured)[:, :3, 3], rotations.as_rotvec()])
        whitening = np.linalg.inv(np.linalg.cholesky(covariances))
        if is_robust:
            squared_norms = np.square(whitening @ errors[..., None]).sum(axis=(1, 2))
            whitening /= np.sqrt(1 + may_be_outlier * squared_norms / _CAUCHY_SCALE**2)[
                :, None, None
            ]
        weights = sparse.bsr_matrix((whitening, range(len(first)), range(len(first) + 1)))
        return weights @ self._build_jacobian(first, second), weights @ errors.ravel()

    def _build_jacobian(self, first: Array, second: Array) -> Any:
        """Of the errors between these poses, by the free poses' updates along the graph's axes."""
        inverse_rotations = self.poses[first, :3, :3].swapaxes(1, 2)
        second_blocks = np.zeros((len(first), 6, 6))
        second_blocks[:, :3, :3] = second_blocks[:, 3:, 3:] = inverse_rotations
        first_blocks, offsets = -second_blocks, (self.poses[second] - self.poses[first])[:, :3, 3]
        first_blocks[:, :3, 3:] = inverse_rotations @ np.cross(np.eye(3), offsets[:, None])
        shape, row_pointers = (6 * len(first), 6 * len(self.poses)), np.arange(len(first) + 1)
        jacobian = sparse.bsr_matrix((first_blocks, first, row_pointers), shape)
        jacobian += sparse.bsr_matrix((second_blocks, second, row_pointers), shape)
        is_free = self.roots != np.arange(len(self.poses))
        return jacobian.tocsc()[:, np.flatnonzero(is_free.repeat(6))]
