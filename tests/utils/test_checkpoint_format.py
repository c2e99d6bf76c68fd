import jax
import jax.numpy as jnp
import numpy as np
import pytest
from orbax.checkpoint import v1 as ocp

from csi2q_jax.utils.checkpoint_format import decode_checkpoint, encode_checkpoint

TREE = {
    "layer": {"kernel/u": np.float32([[1, np.nan], [0, 3]]), "zeros": np.zeros(3, np.complex64)},
    "sequence": [np.int32(index) for index in range(12)],
    "empty": {},
    "none": None,
    "mask": np.array([True, False]),
    "half": np.ones(2, jnp.bfloat16),
}


def assert_equal_trees(actual):
    assert jax.tree.structure(actual) == jax.tree.structure(TREE)
    for leaf, expected in zip(jax.tree.leaves(actual), jax.tree.leaves(TREE), strict=True):
        np.testing.assert_array_equal(leaf, expected, strict=True)


def test_orbax_and_the_decoder_restore_the_encoded_tree(tmp_path):
    files = encode_checkpoint(TREE)
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    assert_equal_trees(ocp.load(tmp_path))
    assert_equal_trees(decode_checkpoint(files))


def test_corrupt_data_raises_a_value_error():
    files = encode_checkpoint(TREE)
    with pytest.raises(ValueError, match=r"DATA_LOSS|OUT_OF_RANGE"):
        decode_checkpoint({k: v[:20] if k.startswith("d/") else v for k, v in files.items()})
