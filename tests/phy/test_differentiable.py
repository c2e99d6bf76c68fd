"""The snippets of docs/differentiable.md, and their gradients against finite differences."""

import contextlib
import dataclasses
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from csi2q_jax import InputError, TransformParams, transform
from csi2q_jax.datasets.frames import make_frames
from csi2q_jax.evaluation.sensitivity import labelled_csi, loss, sensitivity
from csi2q_jax.features.residual_params import ResidualParams
from csi2q_jax.utils.storage import load_arrays
from tests.phy.channels import draw_gaussians

DOCS = Path(__file__).parents[2] / "docs"
# Away from 0 and 1, so that every parameter has a gradient.
INTERIOR_PARAMS = TransformParams(
    0.8, 0.8, 0.3, 0.9, 0.3, 0.3, np.linspace(0.8, 1.2, 52), 0.4, 1.2, 0.9, 0.7
)
INTERIOR_PARAMS = jax.tree.map(np.float32, INTERIOR_PARAMS)
TOLERANCE = 0.03
OUTPUTS = ("embeddings", "logits", "score")


def run_snippets(page_name, directory):
    namespace = {"directory": directory}
    with contextlib.chdir(directory):
        for code in re.findall(r"```python\n(.*?)```", (DOCS / page_name).read_text("utf-8"), re.S):
            exec(code, namespace)
    return SimpleNamespace(**namespace)


@pytest.fixture(scope="module")
def page(site, tmp_path_factory):
    """`office` is of the fast preset, and `model` of the paper preset with a learned transform."""
    directory = tmp_path_factory.mktemp("page")
    shutil.copytree(site.model_path, directory / "runs/office/model")
    shutil.copytree(site.directory / "train", directory / "captures")
    site.write_capture(directory / "new.pcap", 0)
    return run_snippets("differentiable.md", directory)


class GradientProbe:
    """A scalar of one output and its gradients, for each of 24 windows with two antennas.

    In a sum over windows, gradients cancel but rounding errors do not.
    """

    def __init__(self, model, csi, params, normalize):
        def compute_scalar(csi, weights, params, selection):
            kwargs = {"weights": weights, "params": params}
            outputs = [
                model.compute_embeddings(csi, **kwargs),
                model.compute_logits(csi, **kwargs),
                model.compute_unknown_scores(csi, 2, normalize=normalize, **kwargs),
            ]
            scalars = [jnp.sum(x.ravel() * np.cos(np.arange(x.size))) for x in outputs]
            return jnp.sum(selection * jnp.stack(scalars))

        compute = jax.value_and_grad(compute_scalar, (0, 1, 2))
        self._compute = jax.jit(jax.vmap(compute, (0, None, None, None)))
        # Antennas are sorted by amplitude, and a step must not change their order.
        self.csi = np.resize(csi, (24, 2, 2, 52)) * np.float32([1, 0.5])[:, None]
        self.model = model
        self.params = jax.device_get(params)

    def __call__(self, output, csi=None, weights=None, params=None):
        csi = self.csi if csi is None else np.complex64(csi)
        selection = np.float32(np.array(OUTPUTS) == output)
        arguments = csi, weights or self.model.weights, params or self.params, selection
        return jax.device_get(self._compute(*arguments))

    def compute_error(self, output, name, direction, value=None):
        """Takes each window's best step: small ones add rounding error, large ones cross kinks."""
        index = ("csi", "weights", "params").index(name)
        value = value or (self.csi, self.model.weights, self.params)[index]

        def evaluate(step):
            moved = jax.tree.map(lambda x, d: np.asarray(x + step * d, x.dtype), value, direction)
            return self(output, **{name: moved})

        products = jax.tree.map(
            lambda gradient, d: (gradient * d).real.reshape(24, -1).sum(1),
            evaluate(0)[1][index],
            direction,
        )
        exact = sum(jax.tree.leaves(products))
        errors = np.full(24, np.inf)
        for step in (1e-3, 1e-2, 1e-4):
            slope = (evaluate(step)[0] - evaluate(-step)[0]) / (2 * step)
            errors = np.minimum(errors, np.abs(slope - exact) / np.abs(exact).sum())
            if errors.sum() < TOLERANCE:
                break
        return errors.sum()


@pytest.fixture(scope="module")
def probes(page, site):
    # Wrapped phases jump, so unwrapping is at full strength.
    paper_params = INTERIOR_PARAMS._replace(unwrapping=np.float32(1))
    csi = np.concatenate([site.get_csi(device)[::15] for device in range(6)])
    return {
        "paper": GradientProbe(page.model, page.csi, paper_params, normalize=False),
        "fast": GradientProbe(page.office, csi, page.office.transform_params, normalize=True),
    }


def test_training_updates_the_transform_and_the_model_stores_the_result(page):
    initial = TransformParams(**page.config.transform.to_dict())
    for name in ("division", "tone_weights", "stf_weight", "window"):
        assert np.abs(getattr(page.params, name) - np.array(getattr(initial, name))).max() > 1e-3
    assert np.ptp(page.params.tone_weights) > 1e-2
    (checkpoint,) = page.directory.glob("runs/learned/checkpoints/target/*")
    trained = load_arrays(checkpoint)["state"]["params"]["front_ends"]["primary"]
    jax.tree.map(np.testing.assert_array_equal, page.params._asdict(), trained)


def test_loaded_model_applies_the_learned_transform(page):
    actual = page.model.extract_features(page.csi).logits
    np.testing.assert_allclose(
        page.model.compute_logits(page.csi, params=page.params), actual, atol=1e-3
    )
    initial = page.params._replace(tone_weights=np.ones(52, np.float32), division=np.float32(1))
    assert np.abs(page.model.compute_logits(page.csi, params=initial) - actual).max() > 0.01


def test_vmap_sweep_matches_a_loop(page):
    expected = [page.compute_loss(strength) for strength in np.linspace(0, 1, 11, dtype=np.float32)]
    np.testing.assert_allclose(page.losses, expected, rtol=1e-3)
    assert np.ptp(expected) > 0.1


def test_model_applies_its_own_transform(page):
    actual, _ = page.model.transform(page.csi[:4])
    expected, _ = transform(page.csi[:4, None], page.params)
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    residuals = page.office.extract_features(page.samples).inputs["residual"]
    np.testing.assert_allclose(page.features, residuals, atol=1e-2)
    assert page.usable.shape == (240, 1) and page.usable.all()


def test_plain_orbax_and_flax_reproduce_the_logits(page):
    expected = page.office.extract_features(page.samples).logits
    np.testing.assert_allclose(
        run_snippets("models.md", page.directory).logits, expected, atol=1e-3
    )
    np.testing.assert_allclose(page.logits, expected, atol=1e-3)
    assert np.abs(page.logits_without_phase - expected).max() > 0.1


@pytest.mark.parametrize("output", ["logits", "score"])
@pytest.mark.parametrize(
    ("preset", "name"),
    [("paper", x) for x in TransformParams._fields] + [("fast", x) for x in ResidualParams._fields],
)
def test_parameter_gradient_matches_finite_differences(probes, preset, name, output):
    params = INTERIOR_PARAMS
    if preset == "fast":
        params = jax.tree.map(lambda x: x * np.float32(0.8), probes[preset].params)
    signs = np.random.default_rng(0).choice([-1, 1], np.shape(getattr(params, name)))
    direction = jax.tree.map(np.zeros_like, params)._replace(**{name: signs})
    assert probes[preset].compute_error(output, "params", direction, params) < TOLERANCE


@pytest.mark.parametrize("output", OUTPUTS)
@pytest.mark.parametrize(("preset", "step_scale"), [("paper", 1), ("fast", 0.1)])
def test_csi_gradient_matches_finite_differences(probes, preset, step_scale, output):
    probe = probes[preset]
    direction = step_scale * probe.csi * draw_gaussians(np.random.default_rng(0), *probe.csi.shape)
    assert probe.compute_error(output, "csi", direction) < TOLERANCE


@pytest.mark.parametrize("output", OUTPUTS)
@pytest.mark.parametrize("preset", ["paper", "fast"])
def test_network_gradient_matches_finite_differences(probes, preset, output):
    rng, weights = np.random.default_rng(0), probes[preset].model.weights
    direction = jax.tree.map(np.zeros_like, weights)
    direction["params"] = jax.tree.map(lambda x: x * rng.normal(size=x.shape), weights["params"])
    assert probes[preset].compute_error(output, "weights", direction) < TOLERANCE


def test_estimator_gradient_matches_finite_differences(probes):
    weights = probes["fast"].model.weights
    precisions = weights["front_ends"]["fingerprint"]["estimator"]["precisions"]
    # The precisions are ill-conditioned, so the step is relative to each eigenvalue.
    # All receiver states get the same step, which keeps equal states from changing order.
    factors = np.linalg.cholesky(np.complex128(precisions))
    noise = draw_gaussians(np.random.default_rng(0), 52, 52)
    direction = jax.tree.map(np.zeros_like, weights)
    direction["front_ends"]["fingerprint"]["estimator"]["precisions"] = (
        0.2 * factors @ (noise + noise.mT.conj()) @ factors.mT.conj()
    )
    assert probes["fast"].compute_error("score", "weights", direction) < TOLERANCE


@pytest.mark.parametrize("output", OUTPUTS)
@pytest.mark.parametrize("preset", ["paper", "fast"])
def test_gradients_are_finite_for_degenerate_frames(probes, preset, output):
    csi = probes[preset].csi.copy()
    csi[0], csi[1], csi[2, :, 0], csi[3, :, 0, 7], csi[4, ..., 7], csi[5, 0] = 0, 1, 0, np.nan, 0, 0
    csi[6] = draw_gaussians(np.random.default_rng(0), 2, 2, 52)
    values, gradients = probes[preset](output, csi)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves((values, gradients)))
    assert not gradients[0][2:4, :, 0].any() and gradients[0][2:4, :, 1].any(-1).all()


def test_score_under_vmap_matches_identify(probes):
    probe = probes["fast"]
    expected = probe.model.identify(probe.csi.reshape(-1, 2, 52), 2).unknown_score
    np.testing.assert_allclose(probe("score")[0], expected, atol=1e-4)


def test_unnormalized_score_has_a_gradient_where_openmax_saturates(page, probes):
    weights = jax.tree.map(np.copy, page.model.weights)
    weights["params"]["classifier"]["Dense_1"]["kernel"] *= 100
    model, probe = dataclasses.replace(page.model, weights=weights), probes["paper"]
    assert model.identify(probe.csi[:, 0, :1]).unknown_score.min() > 1 - 1e-6
    _, (by_csi, *_) = probe("score", weights=weights)
    assert np.abs(by_csi * probe.csi).sum((1, 2, 3)).min() > 0.01


def test_every_parameter_of_the_fast_preset_has_a_sensitivity(page):
    assert all(np.min(x) > 0 for x in jax.tree.leaves(page.magnitudes_by_score))
    assert page.magnitudes_by_score.params.tone_weights.shape == (52,)


def test_ineffective_parameters_raise_an_error_with_the_cause(page):
    fast, paper, csi = page.office, page.model, page.csi
    fixed_paper = dataclasses.replace(paper, weights={"params": paper.weights["params"]})
    preambles = dataclasses.replace(paper, card=dataclasses.replace(paper.card, sample_width=320))
    one_class = dataclasses.replace(
        fast, architecture=dataclasses.replace(fast.architecture, class_count=1)
    )
    for request, cause in (
        (lambda: fast.transform_params.division, "division cannot .* no extractor"),
        (lambda: fast.transform_params._replace(window=0), "window cannot .* no extractor"),
        (lambda: loss(fast, TransformParams(), csi, page.labels), "no extractor"),
        (lambda: fast.compute_logits(csi, params={"jitter": 1}), "no extractor"),
        (lambda: fast.compute_logits(csi, params={"gain": 1}), "no parameter 'gain'"),
        (lambda: paper.compute_logits(csi, params=ResidualParams()), "no residual features"),
        (
            lambda: fixed_paper.compute_logits(csi, params={"synthesis": 0, "window": 1}),
            "while synthesis is 0",
        ),
        (lambda: preambles.transform_params, "time-domain preambles"),
        (lambda: sensitivity(one_class, csi, page.labels), "one class"),
        (lambda: sensitivity(fast, csi, page.labels, "score"), "objective must be"),
    ):
        with pytest.raises(InputError, match=cause):
            request()


def test_sensitivity_is_the_mean_magnitude_of_the_frame_gradients(page):
    # A frame's gradient in its own CSI is its row of the mean's gradient, times the frame count.
    rms = np.sqrt(np.mean(np.abs(page.csi) ** 2, -1, keepdims=True))
    np.testing.assert_allclose(page.magnitudes.csi, np.abs(page.by_csi * rms).sum(0), rtol=0.01)
    assert page.magnitudes.params.division > abs(page.by_params.division)


def test_frames_without_a_logit_or_without_csi_are_rejected(page):
    unknown_frames = make_frames(page.csi[:2, None], ["x", "y"], ["c", "c"], "simulated")
    with pytest.raises(InputError, match="None of these frames"):
        labelled_csi(page.model, unknown_frames)
    with pytest.raises(InputError, match="preambles"):
        labelled_csi(page.model, dataclasses.replace(unknown_frames, samples=np.ones((2, 1, 320))))


def test_forward_mode_gradients_are_finite_for_an_absent_antenna(page):
    csi = np.concatenate([page.samples[:4], 0 * page.samples[:4]], 1)
    compute_tangents = jax.jit(lambda x: jax.jvp(page.office.compute_unknown_scores, (x,), (x**2,)))
    tangents = compute_tangents(csi)[1]
    assert np.isfinite(tangents).all() and tangents.any()
