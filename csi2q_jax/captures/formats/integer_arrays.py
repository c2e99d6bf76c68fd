"""Parses many cells of text, each an array of integers, at once."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from jaxtyping import Bool, Int16, Integer

# The values of consecutive arrays, and the length of each array.
type _Arrays = tuple[Int16[np.ndarray, " values"], Integer[np.ndarray, " n"]]

# The temporaries for this many arrays, one element per character, stay in the cache.
_ARRAYS_PER_CHUNK = 512
_MAX_DIGIT_COUNT = 3
_SEPARATORS_TO_SPACES = bytes.maketrans(b',;\t|"', b"     ")
# Marks the end of each array when many are parsed in one call. It is outside the int16 range.
_SENTINEL = 99_999


def parse_integer_arrays(
    texts: Sequence[str],
) -> tuple[Int16[np.ndarray, " values"], Integer[np.ndarray, " n"], Integer[np.ndarray, " n"]]:
    """Parses arrays of int16 values, which may be written as 1 or as 1.0.

    Args:
        texts: Numbers separated by spaces, commas, semicolons, tabs or vertical bars.

    Returns:
        The values of all arrays, each array's start index in them, and its length. The length is
        0 for an array that holds anything but int16 values.
    """
    runs = [(np.zeros(0, np.int16), np.zeros(0, int))]
    for start in range(0, len(texts), _ARRAYS_PER_CHUNK):
        runs += _iter_runs(texts[start : start + _ARRAYS_PER_CHUNK])
    values, counts = map(np.concatenate, zip(*runs, strict=True))
    return values, counts.cumsum() - counts, counts


def _iter_runs(texts: Sequence[str]) -> Iterator[_Arrays]:
    """Yields consecutive runs of arrays, each from the fastest parser that accepts it."""
    values, bounds, is_plain = _parse_plain_arrays(texts)
    changes = (is_plain[1:] != is_plain[:-1]).nonzero()[0] + 1
    for start, stop in pairwise([0, *changes.tolist(), len(texts)]):
        if is_plain[start]:
            yield values[bounds[start] : bounds[stop]], np.diff(bounds[start : stop + 1])
        elif arrays := _parse_general_arrays(texts[start:stop]):
            yield arrays
        else:
            malformed = values[:0], np.zeros(1, int)
            yield from (_parse_general_arrays([text]) or malformed for text in texts[start:stop])


def _parse_plain_arrays(
    texts: Sequence[str],
) -> tuple[Int16[np.ndarray, " values"], Integer[np.ndarray, " n+1"], Bool[np.ndarray, " n"]]:
    """Parses what the boards print, three times as fast as `np.fromstring` does.

    That is integers of up to three digits, separated by spaces or commas. The number that would
    end at each character is computed with SIMD operations, and the true ends are then selected.

    Returns:
        The values, the bounds of each array in them, and whether each array is of that form.
    """
    padding = " " * _MAX_DIGIT_COUNT
    characters = np.frombuffer(f"{padding}{' '.join(texts)} ".encode("ascii", "replace"), np.uint8)
    # Views of each character, of the three before it, and of the one after it.
    current, before_1, before_2, before_3, following = (
        slice(_MAX_DIGIT_COUNT + shift, len(characters) - 1 + shift) for shift in (0, -1, -2, -3, 1)
    )
    digits = characters - np.uint8(ord("0"))
    is_digit, is_minus = digits < 10, characters == ord("-")
    is_separator = (characters == ord(" ")) | (characters == ord(","))
    digits *= is_digit.view(np.uint8)
    has_tens = is_digit[before_1]
    has_hundreds = has_tens & is_digit[before_2]

    numbers = (digits[before_2] * has_tens.view(np.uint8)).astype(np.int16)
    numbers *= 100
    numbers += (digits[before_1] * 10 + digits[current]).astype(np.int16)
    is_negative = (
        is_minus[before_1] | (has_tens & is_minus[before_2]) | (has_hundreds & is_minus[before_3])
    )
    numbers *= (1 - 2 * is_negative.view(np.int8)).astype(np.int16)
    (ends,) = (is_digit[current] & ~is_digit[following]).nonzero()

    is_valid = (
        is_separator[current]
        | (is_digit[current] & ~(has_hundreds & is_digit[before_3]))
        | (is_minus[current] & is_separator[before_1] & is_digit[following])
    )
    text_starts = np.cumsum([0, *map(len, texts)]) + np.arange(len(texts) + 1)
    is_plain = np.ones(len(texts), bool)
    is_plain[text_starts.searchsorted((~is_valid).nonzero()[0], "right") - 1] = False
    return numbers.take(ends), ends.searchsorted(text_starts), is_plain


def _parse_general_arrays(texts: Sequence[str]) -> _Arrays | None:
    """Returns None if any array is malformed."""
    data = f" {_SENTINEL} ".join([*texts, ""]).encode().translate(_SEPARATORS_TO_SPACES)
    with suppress(ValueError):
        values = np.fromstring(data, float if b"." in data else np.int64, sep=" ")
        with np.errstate(invalid="ignore"):
            integers = values.astype(np.int16)
        is_int16 = integers == values
        stops = np.flatnonzero(~is_int16)
        if len(stops) == len(texts) and (values[stops] == _SENTINEL).all():
            return integers[is_int16], np.diff(stops, prepend=-1) - 1
    return None
