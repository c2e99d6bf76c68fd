import os

import pytest

from csi2q_jax.cli.process import configure_gpu_environment


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", "--xla_gpu_deterministic_ops=true"),
        ("--xla_dump_to=x", "--xla_dump_to=x --xla_gpu_deterministic_ops=true"),
        ("--xla_gpu_deterministic_ops=false", "--xla_gpu_deterministic_ops=false"),
        ("flags.txt", "flags.txt"),
    ],
)
def test_existing_xla_flags_are_kept(monkeypatch, flags, expected):
    monkeypatch.setenv("XLA_FLAGS", flags)
    configure_gpu_environment()
    assert os.environ["XLA_FLAGS"] == expected
