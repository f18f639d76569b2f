"""Texts to float64, with a point or a comma for the decimal mark."""

import numpy as np

from kprep.columns import Array
from kprep.kernel.characters import Characters, is_among, is_digit

DECIMAL_MARKS = (".", ",")
# Beside the mark that is not the decimal one, these may group thousands.
_GROUP_MARKS = " \u00a0\u2009\u202f'’"
_MINUS = "-−"
# As many as int64 holds. Later digits are far below float64's precision.
_MOST_DIGITS = 18
_MOST_EXPONENT_DIGITS = 4
_WHOLE_POWERS = 10 ** np.arange(_MOST_DIGITS, dtype=np.int64)
_POWERS = np.array([float(10**power) for power in range(309)])


def parse_numbers(text: Characters, decimal: str) -> tuple[Array, Array]:
    """Each trimmed string's number, and whether it is one."""
    ops, points = text.ops, text.points
    digit, sign = is_digit(points), is_among(points, "+" + _MINUS)
    mark, e = points == ord(decimal), is_among(points, "eE")
    group = is_among(points, _GROUP_MARKS + ("," if decimal == "." else "."))
    in_exponent, past_mark = text.count_before(e) > 0, text.count_before(mark) > 0
    in_whole, in_mantissa = ~(in_exponent | past_mark), digit & ~in_exponent
    is_first = text.is_first
    follows_e = is_among(text.at(text.places - 1, ~is_first), "eE")
    significant = in_mantissa & ((text.count_before(digit & (points != 48)) > 0) | (points != 48))

    fits = digit | sign & (is_first | follows_e) | (mark & in_whole) | (e & ~in_exponent)
    fits = fits | group & in_whole & _groups_thousands(text, group, digit & in_whole, significant)
    exponent_digits = text.count(digit & in_exponent)
    has_exponent = (exponent_digits > 0) & (exponent_digits <= _MOST_EXPONENT_DIGITS)
    is_number = (text.count(~fits) == 0) & (text.count(in_mantissa) > 0)
    is_number = is_number & (has_exponent | (text.count(e) == 0))

    minus = is_among(points, _MINUS)
    exponent, _ = _integers(text, digit & in_exponent)
    exponent = ops.where(text.count(minus & in_exponent) > 0, -exponent, exponent)
    mantissa, dropped = _integers(text, significant)
    power = exponent + dropped - text.count(in_mantissa & past_mark)
    size = _times_power_of_ten(text, ops.cast(mantissa, np.float64), power)
    return ops.where(text.count(minus & is_first) > 0, -size, size), is_number


def _groups_thousands(text: Characters, group: Array, whole: Array, significant: Array) -> Array:
    """Marks the places that have whole threes after them, and up to three digits to start."""
    digits_before, groups_before = text.count_before(whole), text.count_before(group)
    digits_after = text.of_row(text.count(whole)) - digits_before
    groups_from_here = text.of_row(text.count(group)) - groups_before
    has_lead = (digits_before > groups_before * 3) & (digits_before <= groups_before * 3 + 3)
    has_no_leading_zero = text.count_before(significant) == digits_before
    return (digits_after == groups_from_here * 3) & has_lead & has_no_leading_zero


def _integers(text: Characters, marks: Array) -> tuple[Array, Array]:
    """The number that each string's first marked digits spell, and how many more there are."""
    ops, count = text.ops, text.count(marks)
    kept = ops.minimum(count, np.int64(_MOST_DIGITS))
    powers = text.of_row(kept) - 1 - text.count_before(marks)
    worth = (text.points - ord("0")) * ops.gather(_WHOLE_POWERS, ops.maximum(powers, np.int64(0)))
    return text.total(ops.where(marks & (powers >= 0), worth, np.int64(0))), count - kept


def _times_power_of_ten(text: Characters, values: Array, power: Array) -> Array:
    """Rounded once, and so as Python would, for up to 15 digits and a power within 22."""
    ops, left = text.ops, abs(power)
    # In two steps, as a long mantissa may need a power that float64 lacks.
    for _ in range(2):
        step = ops.minimum(left, np.int64(len(_POWERS) - 1))
        factor, left = ops.gather(_POWERS, step), left - step
        with np.errstate(over="ignore"):
            values = ops.where(power < 0, values / factor, values * factor)
    return values
