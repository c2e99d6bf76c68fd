"""Variables of a MATLAB file of version 5 to 7.3."""

import os
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import numpy as np

from csi2q_jax.captures.formats import mat5
from csi2q_jax.captures.formats.loading import check_decompressed_size, convert_library_errors
from csi2q_jax.captures.subcarriers import make_complex

_HDF5_OFFSET = 512
_HDF5_MAGIC = b"\x89HDF"


def is_mat(head: bytes) -> bool:
    """Recognizes a MATLAB file.

    Args:
        head: At least the first 128 bytes of a file.

    Returns:
        Whether they are the header of version 5 or later.
    """
    return head.startswith(b"MATLAB ") and head[126:128] in (b"IM", b"MI")


def load_mat(
    path: str | os.PathLike[str], select_names: Callable[[list[str]], Collection[str]] = list
) -> dict[str, np.ndarray]:
    """Loads the numeric, character and cell arrays of a MATLAB file.

    Args:
        path: The file.
        select_names: Chooses among the names of the variables. The default loads all of them.

    Returns:
        Arrays by name, in MATLAB's shapes. A cell array is an object array of arrays, and a
        character array has one string per row. Other classes are omitted.

    Raises:
        InputError: The file is corrupt or exceeds the decompression limit.
    """
    path, byte_count = Path(path), 0

    def reserve_bytes(count: int) -> None:
        nonlocal byte_count
        byte_count += count
        remedy = "Split it, remove unused rows, or save the CSI as .npy, which has no limit."
        check_decompressed_size(path, byte_count, remedy, is_loaded_whole=True)

    with path.open("rb") as file:
        is_hdf5 = file.read(_HDF5_OFFSET + len(_HDF5_MAGIC))[_HDF5_OFFSET:] == _HDF5_MAGIC
    load_variables = _load_hdf5_variables if is_hdf5 else mat5.load_variables
    with convert_library_errors(path, "this MATLAB file cannot be read", "Copy or save it again."):
        variables = load_variables(path, select_names, reserve_bytes)
    return {
        name: value
        for name, value in variables.items()
        if isinstance(value, np.ndarray) and value.dtype.names is None
    }


def _load_hdf5_variables(
    path: Path,
    select_names: Callable[[list[str]], Collection[str]],
    reserve_bytes: Callable[[int], None],
) -> dict[str, Any]:
    import h5py

    # References can form cycles, or lead to one dataset many times.
    remaining_node_count = path.stat().st_size

    def load_node(node: Any) -> np.ndarray | None:
        nonlocal remaining_node_count
        if not isinstance(node, h5py.Dataset) or node.external or node.is_virtual:
            return None
        remaining_node_count -= 1
        if remaining_node_count < 0:
            raise ValueError("its cells refer to more arrays than it can hold")
        reserve_bytes(node.nbytes)
        if node.attrs.get("MATLAB_empty"):
            return np.zeros((0, 0))
        # HDF5 stores MATLAB's axes in reverse order.
        values = np.asarray(node[()]).T
        if values.dtype.names == ("real", "imag"):
            return make_complex(values["real"], values["imag"])
        if node.attrs.get("MATLAB_class") == b"char":
            rows = values.reshape(len(values), -1).tolist() if values.size else []
            return np.array(["".join(map(chr, row)) for row in rows], str)
        if h5py.check_ref_dtype(node.dtype):
            cells = np.empty(values.shape, object)
            for index, reference in np.ndenumerate(values):
                cell = load_node(file[reference])
                cells[index] = np.zeros((0, 0)) if cell is None else cell
            return cells
        return values

    with h5py.File(path, "r") as file:
        names = [name for name in file if isinstance(file.get(name, getlink=True), h5py.HardLink)]
        return {name: load_node(file[name]) for name in select_names(names)}
