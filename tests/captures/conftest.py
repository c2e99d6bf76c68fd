import pytest

from csi2q_jax import read_capture


@pytest.fixture
def read_bytes(tmp_path):
    """Returns a function that writes bytes to a file and reads it as a capture."""

    def read_content(content):
        (tmp_path / "capture").write_bytes(content)
        return read_capture(tmp_path / "capture")

    return read_content
