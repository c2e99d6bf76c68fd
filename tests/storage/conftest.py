import socket

import pytest
from etils.epath.backend import fsspec_backend
from fsspec.implementations.memory import MemoryFileSystem


class FakeBucket(MemoryFileSystem):
    """An in-memory object store. `on_change` is called before each write and deletion."""

    cachable = False

    def __init__(self):
        super().__init__()
        self.store, self.pseudo_dirs = {}, [""]
        self.on_change = lambda path: None

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).removeprefix("gs://"))

    def _open(self, path, mode="rb", **kwargs):
        if mode != "rb":
            self.on_change(path)
        return super()._open(path, mode, **kwargs)

    def rm_file(self, path):
        self.on_change(path)
        super().rm_file(path)

    def mkdir(self, *_, **__):
        pytest.fail("gcsfs would create a bucket")


@pytest.fixture(autouse=True)
def bucket(monkeypatch, tmp_path):
    """Serves gs:// from memory, with the network disabled and an empty working directory."""

    def fail_on_network_access(*arguments):
        pytest.fail(f"network access: {arguments}")

    filesystem = FakeBucket()
    monkeypatch.setenv("EPATH_USE_TF", "0")
    monkeypatch.setattr(fsspec_backend, "fs", lambda path: filesystem)
    monkeypatch.setattr(socket.socket, "connect", fail_on_network_access)
    monkeypatch.setattr(socket, "getaddrinfo", fail_on_network_access)
    working_directory = tmp_path / "cwd"
    working_directory.mkdir()
    monkeypatch.chdir(working_directory)
    yield filesystem
    assert not list(working_directory.iterdir())


@pytest.fixture
def temporary_root(monkeypatch, tmp_path):
    """Replaces the system's temporary directory."""
    (root := tmp_path / "tmp").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(root))
    monkeypatch.setenv("TMPDIR", str(root))
    return root


@pytest.fixture(autouse=True)
def _import_this_checkout(monkeypatch, pytestconfig):
    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath))
