import itertools
import json
from pathlib import Path

import jax
import numpy as np
import pytest
from etils.epath.backend import fsspec_backend

import csi2q_jax
from csi2q_jax.cli import main
from csi2q_jax.datasets.simulated import simulated_csi
from csi2q_jax.errors import InputError
from csi2q_jax.utils.paths import RemoteStorageError, parse_path
from csi2q_jax.utils.storage import list_steps, load_arrays, save_step
from csi2q_jax.utils.temporary import download_if_remote


class Killed(BaseException):
    """Simulates SIGKILL: once it is raised, the bucket accepts no further change."""


def kill_at(bucket, predicate):
    def raise_killed(path):
        raise Killed

    def check_change(path):
        if predicate(path):
            bucket.on_change = raise_killed
            raise Killed

    bucket.on_change = check_change


def assert_same_weights(model, expected):
    jax.tree.map(np.testing.assert_array_equal, model.weights, expected.weights)


def test_a_remote_run_resumes_after_kills_and_equals_a_local_run(
    bucket, tiny_run, tiny_settings, temporary_root, capsys
):
    settings = tiny_settings | {"train.checkpoint_seconds": 0, "report": True}
    config, workdir = csi2q_jax.load_config("default", settings), "gs://bucket/run"
    for text in ("checkpoints/calibration/100/state/_METADATA", "run/model/weights/_METADATA"):
        kill_at(bucket, lambda path, text=text: path.endswith(text))
        steps = {}

        def record_first_step(phase, step, _, steps=steps):
            steps.setdefault(phase, step)

        with pytest.raises(Killed):
            csi2q_jax.train_and_evaluate(config, workdir, progress=record_first_step)
        bucket.on_change = lambda path: None
    assert steps == {"calibration": 50, "target": 0}

    flags = [f"--config.{name}={value}" for name, value in settings.items()]
    assert main(["train", "--workdir", workdir, *flags]) == 0
    assert "gs://bucket/run/report.html" in capsys.readouterr().out
    assert_same_weights(csi2q_jax.Fingerprinter.load(f"{workdir}/model"), tiny_run.model)
    assert not [name for name in bucket.store if "incomplete" in name]
    assert len(bucket.ls("bucket/run/checkpoints/target")) == 1
    assert len(bucket.ls("bucket/run/tensorboard/target")) == 1

    bucket.on_change = pytest.fail
    finished = csi2q_jax.train_and_evaluate(config, workdir)
    assert finished.metrics["curves"] == tiny_run.metrics["curves"]
    assert str(finished.workdir) == workdir
    with pytest.raises(InputError, match=f"{workdir}: holds a run with seed=0, not 1"):
        csi2q_jax.train_and_evaluate(
            csi2q_jax.load_config("default", settings | {"seed": 1}), workdir
        )

    bucket.on_change = lambda path: None
    config = csi2q_jax.load_config(
        "default", {"auxiliary.pretrained": f"{workdir}/source"}, optional=tiny_settings
    )
    assert_same_weights(csi2q_jax.train_and_evaluate(config, "gs://bucket/b").model, tiny_run.model)
    assert not list(temporary_root.iterdir())


def test_a_kill_at_any_request_leaves_a_complete_checkpoint(bucket):
    directory = parse_path("gs://bucket/steps")
    save_step(directory, 1, {"step": np.array(1)})
    initial_store = dict(bucket.store)
    for request_index in itertools.count():
        bucket.store, counter = dict(initial_store), itertools.count(-request_index)
        kill_at(bucket, lambda _, counter=counter: next(counter) == 0)
        try:
            save_step(directory, 2, {"step": np.array(2)})
            break
        except Killed:
            steps = list_steps(directory)
        assert steps
        for step in steps:
            with download_if_remote(step) as path:
                assert load_arrays(path)["step"] == int(step.name)
    assert request_index > 10
    assert [x.name for x in directory.iterdir()] == ["2"]


def test_a_later_process_takes_over_a_remote_workdir(bucket, tiny_settings):
    def start_other_process(*_):
        bucket.pipe("bucket/run/.owner", b"process 7 on another-host")

    config = csi2q_jax.load_config("default", tiny_settings)
    with pytest.raises(InputError, match="process 7 on another-host has resumed this run"):
        csi2q_jax.train_and_evaluate(config, "gs://bucket/run", progress=start_other_process)
    assert not bucket.exists("bucket/run/checkpoints")


@pytest.mark.parametrize("name", ["model", "model.zip"])
def test_commands_read_and_write_remote_models(tiny_run, tmp_path, capsys, name):
    url, device = f"gs://bucket/{name}", tiny_run.model.devices[0]
    tiny_run.model.save(url)
    with pytest.raises(InputError, match="exists already"):
        tiny_run.model.save(url)
    (directory := tmp_path / "captures" / device).mkdir(parents=True)
    np.save(directory / "a.npy", simulated_csi(0, devices=1, places=1, frames=20).samples)

    for command, *arguments in (
        ("identify", str(directory / "a.npy"), "--any-receiver"),
        ("evaluate", str(directory.parent), "--any-receiver", "--json"),
        ("inspect",),
    ):
        outputs = []
        for model in (str(tiny_run.workdir / "model"), url):
            assert main([command, model, *arguments]) == 0
            outputs.append(capsys.readouterr().out.replace(model, ""))
        assert outputs[0] == outputs[1]
    assert main(["enroll", url, "--remove", device, "--output", f"gs://bucket/new/{name}"]) == 0
    model = csi2q_jax.Fingerprinter.load(Path(f"gs://bucket/new/{name}"))
    assert model.devices == tiny_run.model.devices[1:]


def test_a_missing_or_modified_remote_model_is_named(tiny_run, bucket):
    tiny_run.model.save("gs://bucket/run/model")
    header = json.loads(bucket.cat("bucket/run/model/model.json"))
    bucket.rm(f"bucket/run/model/{next(iter(header['checksums']))}")
    for url, cause in (
        ("gs://bucket/other", "there is no such model"),
        ("gs://bucket/run", "Did you mean gs://bucket/run/model"),
        ("gs://bucket/run/model", "is missing"),
    ):
        with pytest.raises(InputError, match=f"{url}: .*{cause}"):
            csi2q_jax.Fingerprinter.load(url)


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (ImportError("Please install gcsfs"), r"pip install 'etils\[epath-gcs\]'"),
        (ValueError("Invalid\ncredentials"), "Invalid credentials.*Check the bucket"),
    ],
)
def test_a_failed_request_is_not_a_damaged_model(monkeypatch, error, expected):
    def raise_error(path):
        raise error

    monkeypatch.setattr(fsspec_backend, "fs", raise_error)
    with pytest.raises(RemoteStorageError, match=f"gs://bucket/model: .*{expected}"):
        csi2q_jax.Fingerprinter.load("gs://bucket/model")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("train --workdir s3://bucket/run", "s3:// is not supported"),
        ("train --workdir GS://bucket/run", "GS:// is not supported"),
        ("train --workdir gs://", "give gs://BUCKET/PATH"),
        ("train --workdir gs://bucket/run[1]", "give gs://BUCKET/PATH"),
        ("train --workdir a --config.data.path=gs://bucket/a", "data.path must be a local"),
        ("train --workdir a --config.data.dataset_dir=gs://bucket/a", "must be a local"),
        ("train --workdir a --config.auxiliary.cache_dir=gs://bucket/a", "must be a local"),
        ("enroll m --remove a --output s3://bucket/m", "s3:// is not supported"),
        ("inspect hf://bucket/m", "hf:// is not supported"),
        ("inspect a.pcap --plot gs://bucket/a.png", "--plot must be a local"),
        ("identify m a.pcap --output gs://bucket/a.csv", "--output must be a local"),
        ("identify m gs://bucket/a.pcap", "must be a local"),
        ("evaluate m gs://bucket/a", "must be a local"),
        ("check gs://bucket/a", "must be a local"),
    ],
)
def test_an_unsupported_url_is_an_error(bucket, capsys, arguments, expected):
    assert main(arguments.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert expected in line
    assert not bucket.store
