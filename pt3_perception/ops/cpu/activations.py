"""GELU and the base-2 exponential on SIMD vectors."""

from __future__ import annotations

from typing import Any

from pt3_perception.ops.cpu.simd import ROUNDING_CONSTANT, add_to_exponent, maximum, minimum
from pt3_perception.ops.jit import inlined

# A minimax fit of erf(t) / t in powers of t * t, for |t| <= 4.
_ERF_NUMERATOR = (1.9748285e-06, 0.0002880424, 0.0040036752, 0.053467566, 0.19624962, 1.128379)
_ERF_DENOMINATOR = (3.7480899e-05, 0.0012163677, 0.015444479, 0.11647669, 0.50725286, 1.0)
# A Chebyshev fit of 2 ** f, for |f| <= 0.5.
_EXP2_COEFFICIENTS = (0.0013390863, 0.0096760319, 0.055503571, 0.24022107, 0.69314719, 1.00000008)


@inlined
def _evaluate_quintic(c: tuple[float, ...], x: Any) -> Any:
    return ((((c[0] * x + c[1]) * x + c[2]) * x + c[3]) * x + c[4]) * x + c[5]


@inlined
def gelu(x: Any) -> Any:
    """The exact form, with erf, accurate to 1e-6."""
    t = minimum(4, maximum(-4, x * 0.70710678))
    return (
        0.5
        * x
        * (
            1
            + t
            * _evaluate_quintic(_ERF_NUMERATOR, t * t)
            / _evaluate_quintic(_ERF_DENOMINATOR, t * t)
        )
    )


@inlined
def exp2(x: Any) -> Any:
    """2 ** x for x <= 0, accurate to 3e-7. `x` is clamped at -60 to avoid slow denormals."""
    x = maximum(-60, x)
    rounded = x + ROUNDING_CONSTANT
    return add_to_exponent(
        _evaluate_quintic(_EXP2_COEFFICIENTS, x - (rounded - ROUNDING_CONSTANT)), rounded
    )
