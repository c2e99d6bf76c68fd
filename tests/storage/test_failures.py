import asyncio
import contextlib
import errno
import gzip
import json
import resource
import subprocess
import sys
import types
import zipfile

import jax
import numpy as np
import pytest
import tensorstore
from orbax.checkpoint import v1 as ocp

import csi2q_jax
from csi2q_jax.cli import main
from csi2q_jax.cli.process import prepare_process
from csi2q_jax.datasets.simulated import simulated_csi
from csi2q_jax.errors import InputError
from csi2q_jax.training.checkpoints import restore_checkpoint
from csi2q_jax.training.tensorboard import write_scalars
from csi2q_jax.utils.storage import save_step
from csi2q_jax.utils.system_errors import WriteError, is_out_of_memory

LIMITED_COMMAND = """
import resource, sys
from csi2q_jax.cli import main

resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[1]),) * 2)
sys.exit(main(sys.argv[2:]))
"""
ALLOCATION_FAILURES = [
    MemoryError(),
    jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 8 bytes.\nDetails"),
    ValueError("RESOURCE_EXHAUSTED: Error reading: Cannot allocate memory [os_error_code='12']"),
    OSError(errno.ENOMEM, "Cannot allocate memory"),
]


@contextlib.contextmanager
def limit_file_size(byte_count):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def fail_with(error):
    def raise_error(*_, **__):
        raise error

    return raise_error


def test_a_failed_checkpoint_gives_one_line_and_the_run_resumes(tiny_run, tiny_settings, tmp_path):
    workdir = tmp_path / "run"
    flags = [f"--config.{name}={value}" for name, value in tiny_settings.items()]
    command = [sys.executable, "-c", LIMITED_COMMAND, "8000", "train", "--workdir", workdir, *flags]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    (line,) = [line for line in result.stderr.splitlines() if ": step " not in line]
    assert result.returncode == 2
    assert line.startswith(f"csi2q: {workdir}/checkpoints/source/")
    assert "File too large. Raise the file size limit" in line
    assert {x.name for x in workdir.rglob("*") if x.is_file()} <= {"config.json", ".lock"}

    run = csi2q_jax.train_and_evaluate(csi2q_jax.load_config("default", tiny_settings), workdir)
    assert run.metrics["curves"] == tiny_run.metrics["curves"]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("byte_count", [10, 4000])
def test_failed_writes_keep_the_earlier_files(tiny_run, tmp_path, caplog, byte_count):
    prepare_process()
    tree, curves = {"a": np.random.default_rng(0).random(9000)}, {"step": range(999)}
    curves["loss"] = curves["step"]
    save_step(tmp_path / "steps", 1, tree)
    write_scalars(tmp_path, "target", curves)
    expected = set(tmp_path.rglob("*"))
    for name, write in {
        "steps/2": lambda: save_step(tmp_path / "steps", 2, tree),
        "model": lambda: tiny_run.model.save(tmp_path / "model"),
        "model.zip": lambda: tiny_run.model.save(tmp_path / "model.zip"),
        "tensorboard": lambda: write_scalars(tmp_path, "target", curves),
    }.items():
        with pytest.raises(WriteError) as raised, limit_file_size(byte_count):
            write()
        assert raised.value.errno == errno.EFBIG
        assert raised.value.filename.startswith(str(tmp_path / name))
        assert set(tmp_path.rglob("*")) == expected
    assert not caplog.records


def test_only_unretrieved_system_errors_are_omitted_from_the_log(caplog):
    prepare_process()
    with contextlib.closing(asyncio.new_event_loop()) as loop:
        for message in ("File too large [os_error_code='27']", "a bug"):
            loop.create_future().set_exception(ValueError(message))
    assert [str(record.exc_info[1]) for record in caplog.records] == ["a bug"]


def test_a_full_temporary_directory_is_not_a_damaged_archive(tiny_run, tmp_path, temporary_root):
    tiny_run.model.save(tmp_path / "model.zip")
    with pytest.raises(WriteError, match="TMPDIR"), limit_file_size(100):
        csi2q_jax.Fingerprinter.load(tmp_path / "model.zip")
    assert not list(temporary_root.iterdir())


def test_a_full_temporary_directory_is_not_a_corrupt_capture(tmp_path, temporary_root):
    with gzip.open(tmp_path / "a.npy.gz", "wb") as file:
        np.save(file, np.ones((99, 52), np.complex64))
    with pytest.raises(WriteError, match="TMPDIR"), limit_file_size(100):
        csi2q_jax.read_capture(tmp_path / "a.npy.gz")
    assert not list(temporary_root.iterdir())


@pytest.mark.parametrize("name", ["result.csv", "plot.png"])
def test_a_failed_output_gives_one_line_and_no_file(tiny_run, tmp_path, capsys, name):
    capture, output = tmp_path / "a.npy", tmp_path / "output" / name
    np.save(capture, simulated_csi(0, devices=1, places=1, frames=20).samples)
    output.parent.mkdir()
    arguments = ["inspect", capture, "--plot", output]
    if output.suffix == ".csv":
        model = tiny_run.workdir / "model"
        arguments = ["identify", model, capture, "--any-receiver", "--output", output]
    assert main([*map(str, arguments)]) == 0
    expected = output.read_bytes()
    with limit_file_size(100):
        assert main([*map(str, arguments)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith(f"csi2q: {output}: cannot be written: File too large.")
    assert [file.read_bytes() for file in output.parent.iterdir()] == [expected]


def test_full_standard_output_gives_one_line(tmp_path):
    command = [sys.executable, "-c", LIMITED_COMMAND, "100", "train", "--settings"]
    with (tmp_path / "output").open("w") as output:
        result = subprocess.run(command, stdout=output, stderr=subprocess.PIPE, check=False)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 2
    assert line.startswith(b"csi2q: standard output: cannot be written: File too large.")


@pytest.mark.parametrize("error", ALLOCATION_FAILURES)
@pytest.mark.parametrize("target", [(tensorstore, "open"), (zipfile.ZipFile, "extractall")])
def test_out_of_memory_is_not_a_damaged_model(
    tiny_run, tmp_path, monkeypatch, capsys, error, target
):
    tiny_run.model.save(tmp_path / "model.zip")
    monkeypatch.setattr(*target, fail_with(error))
    assert main(["inspect", str(tmp_path / "model.zip")]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("csi2q: Out of memory")


@pytest.mark.parametrize("error", ALLOCATION_FAILURES)
def test_out_of_memory_is_not_a_damaged_checkpoint(tmp_path, monkeypatch, error):
    (tmp_path / "checkpoints/target/1").mkdir(parents=True)
    monkeypatch.setattr(ocp, "load", fail_with(error))
    with pytest.raises((MemoryError, OSError), check=is_out_of_memory):
        restore_checkpoint(types.SimpleNamespace(workdir=tmp_path, name="target"))


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_truncated_array_is_a_damaged_checkpoint(tmp_path):
    save_step(tmp_path / "checkpoints/target", 1, {"a": np.random.default_rng(0).random(9000)})
    max(tmp_path.rglob("d/*"), key=lambda file: file.stat().st_size).write_bytes(b"x")
    with pytest.raises(InputError, match="checkpoint is damaged"):
        restore_checkpoint(types.SimpleNamespace(workdir=tmp_path, name="target"))


def test_only_failed_allocations_count_as_out_of_memory():
    with pytest.raises(jax.errors.JaxRuntimeError, check=is_out_of_memory):
        jax.numpy.zeros(2**46).block_until_ready()
    full_disk = ValueError("RESOURCE_EXHAUSTED: No space left on device [os_error_code='28']")
    assert not is_out_of_memory(full_disk)
    assert not is_out_of_memory(InputError("RESOURCE_EXHAUSTED.pcap: is empty."))


def test_a_bug_keeps_its_traceback(tiny_run, monkeypatch):
    monkeypatch.setattr(json, "loads", fail_with(ZeroDivisionError()))
    with pytest.raises(ZeroDivisionError):
        main(["inspect", str(tiny_run.workdir / "model")])
