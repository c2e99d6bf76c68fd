"""Lowering for GPUs and TPUs, and their results against the CPU's if one is present."""

import functools
import re

import jax
import numpy as np
import pytest

from csi2q_jax import load_config, transform
from csi2q_jax.datasets.simulated import simulated_csi
from csi2q_jax.inference.scoring import decide_frames
from csi2q_jax.openset.decision import decide
from csi2q_jax.openset.embeddings import embed_frames
from csi2q_jax.openset.scorer import compute_claim_scores
from csi2q_jax.openset.sequential import screen_suspects, verify_windows
from csi2q_jax.openset.weibull import fit_weibull
from csi2q_jax.phy.estimator import EstimatorParams, estimate_fingerprint
from tests.training.small_jobs import CSI, LABELS, create_jobs, get_step_call


@pytest.fixture(scope="module")
def jobs_by_dtype(tiny_settings, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("jobs")
    return {
        dtype: create_jobs(load_config("default", tiny_settings | {"model.dtype": dtype}), workdir)
        for dtype in ("float32", "bfloat16")
    }


def lower_function(function, *arguments):
    exported = jax.export.export(jax.jit(function), platforms=("cuda", "tpu"))(*arguments)
    assert exported.platforms == ("cuda", "tpu")
    return exported.mlir_module()


def find_matmuls(function, *arguments):
    matmuls = re.findall(r"stablehlo\.dot_general.*", lower_function(function, *arguments))
    assert matmuls
    return matmuls


def get_identify_call(model, csi):
    identify = functools.partial(decide_frames, model.architecture, model.scorer)
    return identify, model.weights, model.open_set, csi


def list_scoring_calls(model, csi):
    """Returns the compiled functions of calibration, the report and `watch`, with arguments."""
    scorer, state, claims = model.scorer, model.open_set.scorer, LABELS[: len(csi)]
    features, statistics = model.extract_features(csi), model.compute_statistics(csi)
    params = EstimatorParams(**model.weights["front_ends"]["fingerprint"]["estimator"])
    return [
        (estimate_fingerprint, csi[:, 0], params),
        (embed_frames, state["projections"], features),
        (scorer.compute_activations, state, features),
        (functools.partial(compute_claim_scores, scorer), state, statistics, claims),
        (functools.partial(decide, scorer), model.open_set, statistics),
        (functools.partial(screen_suspects, scorer), model.open_set, statistics, claims),
        (functools.partial(verify_windows, scorer), model.open_set, statistics, claims, claims > 1),
    ]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_train_steps_lower_with_the_transform_in_float32(jobs_by_dtype, dtype):
    for job in jobs_by_dtype[dtype]:
        matmuls = find_matmuls(*get_step_call(job))
        assert any("bf16" in matmul for matmul in matmuls) == (dtype == "bfloat16")
        assert not any("bf16" in matmul for matmul in matmuls if "x104x" in matmul)
        assert all("HIGHEST" in matmul for matmul in matmuls)


def test_differentiable_outputs_and_their_gradients_lower_at_full_precision(tiny_run):
    model = tiny_run.model

    def sum_outputs(csi, weights, params):
        methods = model.compute_embeddings, model.compute_logits, model.compute_unknown_scores
        return sum(method(csi, weights=weights, params=params).sum() for method in methods)

    arguments = CSI.reshape(4, 3, 52), model.weights, model.transform_params
    matmuls = find_matmuls(jax.value_and_grad(sum_outputs, (0, 1, 2)), *arguments)
    assert all("HIGHEST" in matmul for matmul in matmuls)


def test_weibull_fit_lowers_in_float32():
    assert "bf16" not in lower_function(fit_weibull, CSI.real, CSI.real > 0)


def test_verification_under_vmap_matches_one_batch(tiny_run):
    verify, open_set, *batch = list_scoring_calls(tiny_run.model, CSI[:, None])[-1]
    halves = jax.tree.map(lambda leaf: leaf.reshape(2, 6, *leaf.shape[1:]), batch)
    mapped = jax.jit(jax.vmap(functools.partial(verify, open_set)))(*halves)
    for actual, expected in zip(mapped, verify(open_set, *batch), strict=True):
        np.testing.assert_allclose(np.float32(actual).ravel(), np.float32(expected), atol=1e-4)


def test_accelerator_results_match_the_cpu(tiny_run, jobs_by_dtype):
    if jax.default_backend() == "cpu":
        pytest.skip("there is no accelerator")
    csi = simulated_csi(0, devices=3, places=4, frames=5, antennas=2).samples
    calls = [
        (transform, CSI),
        (fit_weibull, CSI.real, CSI.real > 0),
        get_identify_call(tiny_run.model, csi),
        *list_scoring_calls(tiny_run.model, csi[:12]),
    ]
    for job in jobs_by_dtype["float32"]:
        step, *arguments = get_step_call(job)
        calls.append((lambda *args, step=step: step(*args)[0].optimizer_state[0].mu, *arguments))
    for function, *arguments in calls:
        accelerator_results, cpu_results = (
            jax.tree.leaves(jax.jit(function)(*jax.device_put(arguments, device)))
            for device in (jax.devices()[0], jax.devices("cpu")[0])
        )
        for actual, expected in zip(accelerator_results, cpu_results, strict=True):
            assert actual.devices() != expected.devices()
            actual, expected = np.complex64(actual), np.complex64(expected)
            np.testing.assert_allclose(actual, expected, atol=3e-4 * np.abs(expected).max())


def test_bfloat16_approximates_float32_and_keeps_float32_weights(jobs_by_dtype):
    losses = []
    for _, target_job in jobs_by_dtype.values():
        step, *arguments = get_step_call(target_job)
        state, metrics = jax.jit(step)(*arguments)
        assert {leaf.dtype.name for leaf in jax.tree.leaves(state.params)} == {"float32"}
        losses.append(float(metrics["loss"]))
    assert losses[0] != losses[1]
    assert losses[0] == pytest.approx(losses[1], rel=0.03)
