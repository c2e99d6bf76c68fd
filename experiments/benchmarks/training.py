"""The time to train a model, against the reference's 100 epochs, and that of one identical step."""

import json
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np
import optax
import torch

from csi2q_jax import load_folder
from csi2q_jax.utils.grouping import encode_labels
from experiments.benchmarks import reference
from experiments.benchmarks.measurement import (
    CSI2Q,
    Measurement,
    create_uncached_environment,
    measure_report_seconds,
    time_function,
)

_CLASS_COUNT = 30


class _TrainingResult(NamedTuple):
    model_seconds: float
    total_seconds: float
    report_seconds: float
    accuracy: float


def run_benchmark(quick: bool, data_directory: Path) -> Iterator[Measurement]:
    """Times the reference and the presets, the latter from process start.

    Args:
        quick: Whether to extrapolate the reference's time from 3 epochs, and to skip `paper`.
        data_directory: A directory with train/ and test/.

    Yields:
        The measurements.
    """
    train, test = (load_folder(data_directory / split)[0] for split in ("train", "test"))
    test, labels = test[np.isin(test.device, train.names)], encode_labels(train.device)
    preambles, epoch_count = reference.prepare_inputs(train.samples), 3 if quick else 100
    # The first steps include one-time initialization.
    reference.train_network(preambles[:256], labels[:256], 1)
    start_time = time.perf_counter()
    network = reference.train_network(preambles, labels, epoch_count)
    reference_seconds = (time.perf_counter() - start_time) * 100 / epoch_count
    predictions = np.array(train.names)[reference.create_predictor(network)(test.samples, 64)[1]]
    reference_accuracy = 100 * np.mean(predictions == test.device)
    name = "reference, from 3 epochs" if quick else "reference"
    for label, result in _time_presets(data_directory, quick):
        yield Measurement(
            f"{label}, to a saved model", result.model_seconds, "s", reference_seconds, name
        )
        yield Measurement(
            f"{label}, to its report", result.total_seconds, "s", reference_seconds, name
        )
        yield Measurement(f"{label}, report alone", result.report_seconds, "s")
        yield Measurement(
            f"{label}, accuracy", 100 * result.accuracy, "%", reference_accuracy, name
        )
    yield _time_identical_step()


def _time_presets(data_directory: Path, quick: bool) -> Iterator[tuple[str, _TrainingResult]]:
    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary)
        for preset in ("fast", "default") if quick else ("fast", "default", "paper"):
            yield f"{preset} preset", _time_preset(preset, data_directory, root / preset)
        if not quick:
            # The reference reads one antenna, and its time includes no source phase.
            source = f"--config.auxiliary.pretrained={root / 'paper' / 'source'}"
            flags = source, "--config.data.antennas=strongest"
            result = _time_preset("paper", data_directory, root / "target", *flags)
            yield "paper preset on the reference's work", result


def _time_preset(preset: str, data_directory: Path, workdir: Path, *flags: str) -> _TrainingResult:
    command = [CSI2Q, "train", "--config", preset, "--workdir", workdir, *flags]
    command += [
        f"--config.data.path={data_directory / 'train'}",
        f"--config.data.test_path={data_directory / 'test'}",
    ]
    no_output: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    start_time = time.perf_counter()
    with subprocess.Popen(command, env=create_uncached_environment(), **no_output) as process:
        while process.poll() is None and not (workdir / "model").exists():
            time.sleep(0.02)
        model_seconds = time.perf_counter() - start_time
    total_seconds = time.perf_counter() - start_time
    accuracy = json.loads((workdir / "metrics.json").read_bytes())["accuracy"]
    return _TrainingResult(model_seconds, total_seconds, measure_report_seconds(workdir), accuracy)


class _ReferenceNetwork(nn.Module):
    """The layers of `reference.build_network`, in Flax."""

    @nn.compact
    def __call__(self, hidden: jax.Array) -> jax.Array:
        for channels in reference.CHANNELS[1:]:
            hidden = nn.Conv(channels, (reference.KERNEL_SIZE,))(hidden)
            hidden = nn.relu(nn.BatchNorm(use_running_average=False)(hidden))
        hidden = nn.Dropout(0.5, deterministic=False)(hidden.reshape(len(hidden), -1))
        return nn.Dense(_CLASS_COUNT)(hidden)


def _time_identical_step() -> Measurement:
    batch = np.random.default_rng(0).standard_normal((reference.BATCH_SIZE, 320, 2), np.float32)
    labels, key = np.arange(reference.BATCH_SIZE) % _CLASS_COUNT, jax.random.key(0)
    network, optimizer = _ReferenceNetwork(), optax.adam(1e-3)
    variables = jax.jit(network.init)(key, batch)

    @jax.jit
    def train_step(params: Any, state: Any, batch: jax.Array, key: jax.Array) -> Any:
        def loss_fn(params: Any) -> tuple[jax.Array, Any]:
            weights = variables | {"params": params}
            logits, batch_stats = network.apply(weights, batch, rngs=key, mutable="batch_stats")
            losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
            return losses.mean(), batch_stats

        gradients, batch_stats = jax.grad(loss_fn, has_aux=True)(params)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(params, updates), state, batch_stats

    arguments = variables["params"], optimizer.init(variables["params"]), jax.device_put(batch), key
    seconds = time_function(lambda: jax.block_until_ready(train_step(*arguments)), call_count=10)
    torch_step = reference.create_train_step(reference.build_network(_CLASS_COUNT), 100)
    preambles = torch.from_numpy(batch)[:, None].permute(0, 3, 1, 2)
    tensors = preambles.to(reference.DEVICE), torch.from_numpy(labels).to(reference.DEVICE)
    torch_seconds = time_function(
        lambda: (torch_step(*tensors), reference.wait_for_device()), call_count=10
    )
    label = "one step of the reference network, in JAX"
    return Measurement(label, 1e3 * seconds, "ms", 1e3 * torch_seconds, "PyTorch")
