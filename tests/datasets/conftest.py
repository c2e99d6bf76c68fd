import functools
import socket

import pytest

from csi2q_jax.datasets.published import load_dataset


@pytest.fixture
def forbid_network_access(monkeypatch):
    """Fails any test that looks up another host, or in which TFDS contacts its bucket."""
    from tensorflow_datasets.core.utils import gcs_utils

    resolve = socket.getaddrinfo

    def resolve_loopback(host, *arguments, **options):
        assert host == "127.0.0.1"
        return resolve(host, *arguments, **options)

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback)
    monkeypatch.setattr(gcs_utils, "gcs_path", lambda *_: pytest.fail("TFDS asked for its bucket"))


@pytest.fixture
def load(tmp_path):
    return functools.partial(
        load_dataset, data_dir=tmp_path / "tfds", manual_dir=tmp_path / "manual"
    )
