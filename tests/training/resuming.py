"""Interruption of a training run, and the steps from which its phases resume."""

import pytest

from csi2q_jax import train_and_evaluate


def train_with_interruption(config, workdir, phase, step):
    """Interrupts `phase` at `step`, and resumes. Returns the run and each phase's first step."""

    def interrupt_phase(name, completed_count, _):
        if name == phase and completed_count >= step:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train_and_evaluate(config, workdir, progress=interrupt_phase)
    return resume_run(config, workdir)


def resume_run(config, workdir):
    """Returns the finished run, and the first step of each phase that had steps left."""
    first_steps = {}
    run = train_and_evaluate(
        config, workdir, progress=lambda name, step, _: first_steps.setdefault(name, step)
    )
    return run, first_steps
