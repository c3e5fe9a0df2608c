"""The `cpu` backend: Numba kernels."""
