"""The files of an Orbax checkpoint of host arrays, encoded and decoded with TensorStore alone.

Importing and starting Orbax takes ten times as long as this module needs for a model's weights.
"""

import json
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import tensorstore as ts

_SEQUENCE_KEY, _DICT_KEY = 1, 2
_EMPTY_TYPES: dict[str, Any] = {"Dict": dict, "List": list, "Tuple": tuple, "None": type(None)}
_HANDLER = "orbax.checkpoint._src.handlers.pytree_checkpoint_handler.PyTreeCheckpointHandler"
_DATABASE = {"driver": "ocdbt", "base": "memory://"}


def encode_checkpoint(tree: dict[str, Any]) -> dict[str, bytes]:
    """Encodes a tree as a checkpoint that Orbax restores.

    Args:
        tree: Nested dicts and sequences of arrays.

    Returns:
        The content of each file, by its path within the checkpoint's directory.
    """
    context, entries = ts.Context(), {}
    with ts.Transaction(atomic=True) as transaction:
        database = ts.KvStore.open(_DATABASE, context=context).result()
        database = database.with_transaction(transaction)
        for path, leaf in jax.tree.leaves_with_path(tree, lambda x: _get_empty_type(x) != ""):
            keys = [jax.tree_util.keystr((entry,), simple=True) for entry in path]
            is_index = [isinstance(entry, jax.tree_util.SequenceKey) for entry in path]
            empty_type = _get_empty_type(leaf)
            entries[str(tuple(keys))] = {
                "key_metadata": [
                    {"key": key, "key_type": _SEQUENCE_KEY if flag else _DICT_KEY}
                    for key, flag in zip(keys, is_index, strict=True)
                ],
                "value_metadata": {
                    "value_type": empty_type or "np.ndarray",
                    "skip_deserialize": bool(empty_type),
                },
            }
            if not empty_type:
                _write_array(database, keys, np.asarray(leaf))
    memory = ts.KvStore.open("memory://", context=context).result()
    metadata = {
        "tree_metadata": entries,
        "use_ocdbt": True,
        "use_zarr3": False,
        "store_array_data_equal_to_fill_value": True,
    }
    return {name.decode(): memory[name] for name in memory.list().result()} | {
        "_METADATA": json.dumps(metadata).encode(),
        "_CHECKPOINT_METADATA": json.dumps({"item_handlers": _HANDLER}).encode(),
        "commit_success.txt": b"",
    }


def decode_checkpoint(files: Mapping[str, bytes]) -> dict[str, Any]:
    """Inverts `encode_checkpoint`. Like Orbax, it returns every nonempty sequence as a list.

    Args:
        files: The content of each file, by its path within the checkpoint's directory.

    Returns:
        The tree, with NumPy arrays.

    Raises:
        KeyError: A file or a field is missing.
        ValueError: A file is corrupt.
    """
    context = ts.Context()
    memory = ts.KvStore.open("memory://", context=context).result()
    for name, content in files.items():
        memory[name] = content
    database = ts.KvStore.open(_DATABASE, context=context).result()
    tree: dict[Any, Any] = {}
    for entry in json.loads(files["_METADATA"])["tree_metadata"].values():
        path, node = entry["key_metadata"], tree
        keys = [int(x["key"]) if x["key_type"] == _SEQUENCE_KEY else x["key"] for x in path]
        for key in keys[:-1]:
            node = node.setdefault(key, {})
        if empty_type := _EMPTY_TYPES.get(entry["value_metadata"]["value_type"]):
            node[keys[-1]] = empty_type()
        else:
            node[keys[-1]] = _open_array(database, keys, open=True).read().result()
    return _restore_lists(tree)


def _get_empty_type(node: Any) -> str:
    names = (name for name, kind in _EMPTY_TYPES.items() if isinstance(node, kind) and not node)
    return next(names, "")


def _open_array(database: ts.KvStore, keys: list[Any], **options: Any) -> ts.TensorStore:
    directory = database / f"{'.'.join(map(str, keys))}/"
    return ts.open({"driver": "zarr"}, kvstore=directory, **options).result()


def _write_array(database: ts.KvStore, keys: list[str], array: np.ndarray) -> None:
    _open_array(database, keys, create=True, shape=array.shape, dtype=array.dtype)[...] = array


def _restore_lists(node: Any) -> Any:
    if not isinstance(node, dict):
        return node
    children = {key: _restore_lists(child) for key, child in node.items()}
    return [children[index] for index in range(len(children))] if 0 in children else children
