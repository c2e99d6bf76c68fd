import errno
import os
import signal
import subprocess
import sys

import pytest

from csi2q_jax.utils.system_errors import WriteError
from csi2q_jax.utils.temporary import write_atomically, write_file

WRITER = """
import pathlib, select, sys
from csi2q_jax.cli.failures import exit_cleanly_on_sigterm
from csi2q_jax.utils.temporary import write_atomically

with exit_cleanly_on_sigterm(), write_atomically(pathlib.Path(sys.argv[1])) as path:
    path.write_text("content")
    print(flush=True)
    # Python does not see a signal that arrives just before a blocking call, so this polls.
    while not select.select([sys.stdin], [], [], 0.05)[0]:
        pass
"""


@pytest.fixture
def directory(tmp_path):
    (tmp_path / "output").mkdir()
    return tmp_path / "output"


@pytest.fixture
def writer(directory):
    """A process in the middle of writing `directory/slow`, until its standard input closes."""
    command = [sys.executable, "-c", WRITER, directory / "slow"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        assert len(list(directory.iterdir())) == 1
        yield process


def list_names(directory):
    return sorted(path.name for path in directory.iterdir())


def test_sigterm_removes_the_temporary_file(writer, directory):
    writer.terminate()
    assert writer.wait(30) == -signal.SIGTERM
    assert list_names(directory) == []


def test_the_next_write_removes_what_sigkill_left(writer, directory):
    writer.kill()
    writer.wait()
    assert len(list_names(directory)) == 1
    write_file(directory / "other", b"")
    assert list_names(directory) == ["other"]


def test_a_live_process_keeps_its_temporary_file(writer, directory):
    write_file(directory / "other", b"")
    writer.stdin.close()
    assert writer.wait(30) == 0
    assert (directory / "slow").read_text() == "content"
    assert list_names(directory) == ["other", "slow"]


def test_user_files_and_symlinks_are_never_removed(writer, directory, tmp_path):
    writer.kill()
    writer.wait()
    (orphan,) = directory.iterdir()
    orphan.symlink_to(orphan.rename(tmp_path / "recovered"))
    (directory / ".csi2q-tmp-notes" / "content").mkdir(parents=True)
    (directory / ".other.1234").write_text("notes")
    expected = {*tmp_path.rglob("*"), directory / "other"}
    write_file(directory / "other", b"")
    assert set(tmp_path.rglob("*")) == expected


def test_another_hosts_directory_is_removed_only_after_a_day(writer, directory):
    writer.kill()
    writer.wait()
    (owner_file,) = directory.glob("*/owner@*")
    owner_file = owner_file.rename(owner_file.with_name("owner@another-host"))
    write_file(directory / "other", b"")
    assert owner_file.exists()
    os.utime(owner_file, (0, owner_file.stat().st_mtime - 25 * 3600))
    write_file(directory / "other", b"")
    assert list_names(directory) == ["other"]


@pytest.mark.parametrize(
    ("number", "remedy"),
    [(errno.ENOSPC, "Free"), (errno.EDQUOT, "quota"), (errno.EROFS, "writable location")],
)
def test_a_failed_write_names_the_file_and_keeps_its_content(directory, number, remedy):
    (path := directory / "result").write_text("old")
    with pytest.raises(WriteError, match=remedy) as raised, write_atomically(path) as temporary:
        temporary.write_text("partial")
        raise OSError(number, os.strerror(number))
    assert str(raised.value).startswith(f"{path}: cannot be written: {os.strerror(number)}.")
    assert path.read_text() == "old"
    assert list_names(directory) == ["result"]


def test_a_failed_read_is_not_attributed_to_the_output(directory):
    with pytest.raises(FileNotFoundError, match="input"), write_atomically(directory / "result"):
        (directory / "input").read_bytes()
