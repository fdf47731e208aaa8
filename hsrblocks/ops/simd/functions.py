"""Elementary functions on SIMD vectors, accurate to the last two bits of float32."""

import math

from hsrblocks.ops.simd.jit import inline
from hsrblocks.ops.simd.vectors import Vector, fma, select_if_less, shift_into_exponent

LOG2_E = math.log2(math.e)
_ROUNDING_BIAS = 1.5 * 2**23 + 127  # x + _ROUNDING_BIAS has round(x) + 127, the biased exponent, in its lowest bits
_MIN_EXPONENT = -80.0  # stays well above subnormal numbers, which cost about 100 cycles on some processors
_MAX_EXPONENT = 128.0


@inline
def exp2(x: Vector) -> Vector:
    """Compute 2^x, with `x` clamped to [_MIN_EXPONENT, _MAX_EXPONENT]."""
    x = select_if_less(x, _MIN_EXPONENT, _MIN_EXPONENT, x)
    x = select_if_less(_MAX_EXPONENT, x, _MAX_EXPONENT, x)
    biased = x + _ROUNDING_BIAS
    fraction = x - (biased - _ROUNDING_BIAS)
    # A minimax fit of 2^fraction on [-1/2, 1/2]. It is exactly 1 at 0, so that slow decays accumulate no bias.
    polynomial = fma(fraction, 1.32647272e-3, 9.67151243e-3)
    polynomial = fma(polynomial, fraction, 5.55073374e-2)
    polynomial = fma(polynomial, fraction, 2.40222421e-1)
    polynomial = fma(polynomial, fraction, 6.93146978e-1)
    polynomial = fma(polynomial, fraction, 1.0)
    return polynomial * shift_into_exponent(biased)


@inline
def sigmoid(x: Vector) -> Vector:
    return 1.0 / (1.0 + exp2(x * -LOG2_E))


@inline
def softplus(x: Vector) -> Vector:
    """Compute max(x, 0) + log(1 + t), where t = exp(-|x|), from the series of log(1 + t) = 2 artanh(t / (2 + t))."""
    exponential = exp2(select_if_less(x, 0.0, x, 0.0 - x) * LOG2_E)
    ratio = exponential / (2.0 + exponential)
    ratio_squared = ratio * ratio
    series = fma(ratio_squared, 2 / 13, 2 / 11)
    series = fma(series, ratio_squared, 2 / 9)
    series = fma(series, ratio_squared, 2 / 7)
    series = fma(series, ratio_squared, 2 / 5)
    series = fma(series, ratio_squared, 2 / 3)
    series = fma(series, ratio_squared, 2.0)
    return fma(series, ratio, select_if_less(x, 0.0, 0.0, x))
