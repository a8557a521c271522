"""Integer helpers that both Python and Numba kernels can call."""

from numba.extending import register_jitable


@register_jitable
def ceil_divide(dividend: int, divisor: int) -> int:
    """Return `dividend / divisor` rounded up, for a positive `divisor`."""
    return (dividend + divisor - 1) // divisor


@register_jitable
def round_up(value: int, multiple: int) -> int:
    """Return the smallest multiple of `multiple` that is at least `value`."""
    return ceil_divide(value, multiple) * multiple
