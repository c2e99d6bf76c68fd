"""Every module-level jitted function lowers for CUDA and TPU, with the arguments of real calls."""

import functools
import importlib
import re
import sys
from pathlib import Path

import jax
import pytest

import csi2q_jax
from csi2q_jax.config.simulator import Scenario
from csi2q_jax.datasets.simulated import simulated_csi
from csi2q_jax.evaluation.explanation.fingerprints import compare_fingerprints
from csi2q_jax.inference import cascade
from csi2q_jax.inference.adaptation import adapt
from csi2q_jax.inference.execution import defer_compilation
from csi2q_jax.openset import scorer, weibull
from csi2q_jax.phy import preamble, receiver, transform
from tests.simulated_site import ENROLLED_COUNT, watch_captures
from tests.training.small_jobs import CSI, PREAMBLES

PACKAGE_DIRECTORY = Path(csi2q_jax.__file__).parent


def find_jitted_functions():
    """Returns a (module, name, function) triple for each name under which one is imported."""
    for path in PACKAGE_DIRECTORY.rglob("*.py"):
        if "jax.jit" in path.read_text("utf-8"):
            parts = path.relative_to(PACKAGE_DIRECTORY.parent).with_suffix("").parts
            importlib.import_module(".".join(parts).removesuffix(".__init__"))
    return [
        (module, name, value)
        for module_name, module in [*sys.modules.items()]
        if module_name.startswith("csi2q_jax.")
        for name, value in vars(module).items()
        if isinstance(value, jax.stages.Wrapped)
    ]


def call_every_function(site, logit_model, workdir):
    """A new jitted function needs a call here, unless it runs inside one that has a call."""
    simulated_csi(0, devices=1, places=1, frames=1, scenario=Scenario(gain_states=True))
    config = csi2q_jax.load_config("fast", site.overrides | {"train.min_steps": 0})
    csi2q_jax.train_and_evaluate(config, workdir)
    model, capture = site.model, site.get_capture(0)
    for scored_model in (model, logit_model):
        scored_model.identify(capture)
        scored_model.identify(capture, 10)
    watch_captures(model, capture)
    csi2q_jax.enrol(logit_model, "new", [site.get_capture(5)])
    adapt(model, [site.get_capture(device) for device in range(ENROLLED_COUNT)])
    statistics = model.compute_statistics(capture.csi)
    with defer_compilation(1000):
        model.compute_activations(capture.csi)
    compare_fingerprints(model, jax.tree.map(lambda x: x.sum(0)[None], statistics), 0)
    model_parts = model.architecture, model.scorer, model.weights, model.open_set

    @jax.make_jaxpr
    def trace_other_functions():
        model.transform(capture.csi)
        model.compute_unknown_scores(capture.csi, 10, normalize=False)
        scorer.compute_unknown_scores(model.scorer, model.open_set.scorer, statistics)
        cascade.compute_estimator_statistics(*model_parts, capture.csi)
        weibull.fit_weibull(CSI.real, CSI.real > 0)
        receiver.equalize_preamble(PREAMBLES)
        preamble.synthesize_preamble(CSI)
        transform.transform(CSI)

    trace_other_functions()


def to_abstract(leaf):
    is_array = isinstance(leaf, jax.Array)
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) if is_array else leaf


def test_every_jitted_function_lowers_at_full_precision(site, logit_model, tmp_path):
    first_calls, references = {}, find_jitted_functions()

    def record_call(function, *args, **kwargs):
        first_calls.setdefault(function, jax.tree.map(to_abstract, (args, kwargs)))
        return function(*args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        for module, name, function in references:
            patch.setattr(module, name, functools.partial(record_call, function))
        call_every_function(site, logit_model, tmp_path)

    lowered_names = set()
    for function, (args, kwargs) in first_calls.items():
        text = jax.export.export(function, platforms=("cuda", "tpu"))(*args, **kwargs).mlir_module()
        lowered_names |= {function.__name__, *re.findall(r"func\.func private @(\w+)", text)}
        for matmul in re.findall(r"stablehlo\.(?:dot_general|convolution).*", text):
            assert "HIGHEST" in matmul, function.__name__
    assert {function.__name__ for *_, function in references} - lowered_names == set()
