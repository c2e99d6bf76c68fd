"""Training jobs on twelve random frames, for tests of a single step."""

import functools

import jax
import numpy as np

from csi2q_jax.config.overrides import parse_settings
from csi2q_jax.datasets.frames import make_frames
from csi2q_jax.training.data import load_task
from csi2q_jax.training.jobs import Examples
from csi2q_jax.training.run_inputs import RunInputs
from csi2q_jax.training.source import create_source_job
from csi2q_jax.training.target import create_target_job

_RNG = np.random.default_rng(0)
CSI = np.complex64(1 + 0.3 * _RNG.normal(size=(12, 52)) + 0.3j * _RNG.normal(size=(12, 52)))
PREAMBLES = np.complex64(_RNG.normal(size=(12, 320)) + 1j * _RNG.normal(size=(12, 320)))
LABELS = np.arange(12, dtype=np.int32) % 3
_NO_SPLITS = {"data.min_frames": 4, "data.test_fraction": 0, "openmax.validation_fraction": 0}


def create_jobs(config, workdir):
    """Returns the source job, and a target job that uses its untrained extractor."""
    settings, names = parse_settings(config, _NO_SPLITS), LABELS.astype(str)
    task = load_task(settings, make_frames(CSI[:, None], names, names, "simulated"))
    run = RunInputs(settings, task, workdir)
    source = create_source_job(run, Examples(PREAMBLES, LABELS))
    variables = source.initial_state.params | source.initial_state.collections
    extractor = {name: tree["primary"] for name, tree in variables.items()}
    return source, create_target_job("target", run, extractor, hold_out=False)[0]


def get_step_call(job):
    """Returns the job's train step, followed by its arguments for the first step."""
    batch = job.examples.samples, job.examples.labels
    arguments = job.initial_state, job.constants, *batch, jax.random.key(0)
    return functools.partial(job.step, job.config), *arguments
