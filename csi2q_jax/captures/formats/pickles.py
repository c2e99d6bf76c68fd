"""Loads pickles of plain data through an allowlist, so that no code from the file is executed."""

import mmap
import pickle
import pickletools
import re
from pathlib import Path
from typing import Any, BinaryIO, cast

import numpy as np

from csi2q_jax.captures.formats.loading import convert_library_errors


class _SafeDtype:
    """Replaces `numpy.dtype`, whose unpickling trusts the sizes and flags in the file."""

    def __init__(self, code: str, *_: object) -> None:
        if not re.fullmatch(r"[biufcU]\d{1,3}", code):
            raise ValueError(f"it holds an array of type {code!r}, not of numbers or text")
        self.dtype = np.dtype(code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _SafeArray(np.ndarray):
    def __setstate__(self, state: tuple[Any, ...]) -> None:
        version, shape, safe_dtype, is_fortran, data = state
        validated = _build_array(data, safe_dtype, shape)
        super().__setstate__((version, validated.shape, validated.dtype, is_fortran, data))


def _build_array(
    data: bytes, safe_dtype: _SafeDtype, shape: tuple[int, ...], order: Any = "C"
) -> np.ndarray:
    return np.frombuffer(data, np.dtype(safe_dtype.dtype.str)).reshape(shape, order=order)


_ALLOWED_GLOBALS = {
    "numpy.ndarray": None,
    "numpy.dtype": _SafeDtype,
    "numpy.core.multiarray._reconstruct": lambda *_: _SafeArray(0),
    "numpy.core.multiarray.scalar": lambda safe_dtype, data: _build_array(
        data, safe_dtype, ()
    ).item(),
    "numpy.core.numeric._frombuffer": _build_array,
    # Protocols below 3 encode bytes objects with these.
    "_codecs.encode": lambda text, _: text.encode("latin1"),
    "__builtin__.bytes": lambda: b"",
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        qualified_name = f"{module.replace('numpy._core', 'numpy.core')}.{name}"
        if qualified_name not in _ALLOWED_GLOBALS:
            raise ValueError(
                f"it holds a {qualified_name[:80]}, whose unpickling could execute code"
            )
        replacement = _ALLOWED_GLOBALS[qualified_name]
        # A pickle can set attributes on the returned object, so each call gets a new wrapper.
        return lambda *arguments: cast(Any, replacement)(*arguments)


def _check_lengths(file: BinaryIO) -> None:
    """Validates lengths and memo indices, for which `pickle` allocates memory unchecked."""
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        for count, (opcode, argument, _) in enumerate(pickletools.genops(cast(BinaryIO, content))):
            limit = count if opcode.name.endswith("PUT") else len(content)
            if opcode.name.endswith(("PUT", "FRAME")) and cast(int, argument) > limit:
                raise ValueError("it is corrupt or truncated")


def load_pickle(path: Path) -> Any:
    """Loads a pickle of plain data without executing code from it.

    Args:
        path: The file.

    Returns:
        Nested dicts, lists, numbers, strings, and NumPy arrays of numbers or strings.

    Raises:
        InputError: The file is corrupt or holds any other type.
    """
    remedy = "Save it again with only dicts, lists and NumPy arrays."
    with (
        path.open("rb") as file,
        convert_library_errors(path, "this pickle cannot be used", remedy),
    ):
        _check_lengths(file)
        return _Unpickler(file).load()
