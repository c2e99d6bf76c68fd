"""Two hosts on the loopback interface. One pair of processes runs every scenario, for speed."""

import contextlib
import json
import socket
import subprocess
import sys

import filelock
import pytest

HOST_PROGRAM = """
import errno, json, sys
from unittest import mock

import csi2q_jax, jax
from csi2q_jax.training import distributed

# Two processes cannot share one accelerator.
jax.config.update("jax_platforms", "cpu")
cluster, rank, root, settings = sys.argv[1], int(sys.argv[2]), sys.argv[3], json.loads(sys.argv[4])
distributed.join_cluster(f"{cluster},{rank},2")
results = {}

def train(name, workdir, changes={}, use_own_data=False):
    config = csi2q_jax.load_config("default", changes if rank else {}, optional=settings)
    frames = None
    if use_own_data:
        from csi2q_jax.datasets.simulated import simulated_csi
        frames = simulated_csi(rank, devices=3, places=8, frames=20)
    try:
        results[name] = csi2q_jax.train_and_evaluate(config, f"{root}/{workdir}", frames).metrics
    except (csi2q_jax.InputError, OSError) as error:
        results[name] = str(error)

train("unshared", f"host{rank}")
train("locked", "locked")
train("settings", "settings", {"seed": 1})
train("data", "data", use_own_data=True)
train("missing", "missing", {"data.path": f"{root}/no-captures"})
full_disk = OSError(errno.ENOSPC, "No space left on device")
with mock.patch("orbax.checkpoint.CheckpointManager.save", side_effect=full_disk):
    train("full", "run")
train("resumed", "run")
print(json.dumps(results))
"""


@pytest.fixture(scope="module")
def results(tmp_path_factory, tiny_settings):
    """Each scenario's error messages or metrics, by rank."""
    root = tmp_path_factory.mktemp("hosts")
    settings = tiny_settings | {"auxiliary.weight": 0, "model.extractor": "none"}
    settings |= {"train.min_steps": 100, "train.checkpoint_seconds": 0, "openmax.refit": False}
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    with contextlib.ExitStack() as stack:
        stack.enter_context(filelock.FileLock(root / "locked" / ".lock"))
        processes = []
        for rank in "01":
            command = [
                sys.executable,
                "-c",
                HOST_PROGRAM,
                address,
                rank,
                root,
                json.dumps(settings),
            ]
            processes.append(stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE)))
            stack.callback(processes[-1].kill)
        outputs = [json.loads(x.communicate(timeout=300)[0].splitlines()[-1]) for x in processes]
    assert not list(root.rglob(".csi2q-*"))
    return {name: [output[name] for output in outputs] for name in outputs[0]}


def test_hosts_with_separate_workdirs_stop(results):
    assert all("is not shared: host 1 " in message for message in results["unshared"])


@pytest.mark.parametrize(
    ("scenario", "rank", "cause"),
    [
        ("locked", 0, "a run that is in progress"),
        ("settings", 1, "seed=0, not 1"),
        ("data", 1, "other data"),
        ("missing", 1, "no-captures"),
        ("full", 0, "No space left on device"),
    ],
)
def test_an_error_on_one_host_stops_the_other(results, scenario, rank, cause):
    message = results[scenario][rank]
    assert cause in message
    assert results[scenario][1 - rank] == f"Host {rank} failed: {message}"


def test_hosts_finish_the_run_after_a_failed_write(results):
    first, second = results["resumed"]
    assert first["curves"]["target"]["step"] == [50, 100]
    assert first["curves"] == second["curves"]
