import jax
import numpy as np
import optax
import pytest

from csi2q_jax import load_config
from csi2q_jax.training.jobs import draw_batches
from csi2q_jax.training.steps import compute_target_objective, make_batch
from tests.training.small_jobs import create_jobs, get_step_call


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    overrides = {"model.channels": 4, "train.batch_size": 5, "train.weight_decay": 0.1}
    # Jitter correction would drop the random frames.
    config = load_config("paper", overrides | {"transform.jitter": 0})
    return create_jobs(config, tmp_path_factory.mktemp("steps"))[1]


@pytest.fixture(scope="module")
def compute_gradients(job):
    """Maps the auxiliary weight to the gradients of the trained and of the source parameters."""
    batch = make_batch(job.config, job.constants, job.examples.samples, job.examples.labels)

    def compute_objective(params, source, auxiliary_weight):
        hyperparameters = job.constants.hyperparameters._replace(auxiliary_weight=auxiliary_weight)
        constants = job.constants._replace(hyperparameters=hyperparameters, source=source)
        key = jax.random.key(0)
        return compute_target_objective(job.config, params, {}, constants, batch, key)[0]

    gradient_fn = jax.jit(jax.grad(compute_objective, argnums=(0, 1)))
    return lambda weight: gradient_fn(job.initial_state.params, job.constants.source, weight)


def flatten_tree(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def test_source_extractor_gets_no_gradient(compute_gradients):
    target, source = compute_gradients(0.3)
    assert flatten_tree(target).any()
    assert not flatten_tree(source).any()


def test_auxiliary_weight_scales_only_the_gradient_of_the_target_extractor(compute_gradients):
    gradients = [compute_gradients(weight)[0] for weight in (0.0, 0.3, 0.6)]
    zero, single, double = (flatten_tree(tree["params"]["primary"]) for tree in gradients)
    assert np.abs(single - zero).max() > 1e-4
    np.testing.assert_allclose(double - zero, 2 * (single - zero), atol=1e-6)
    assert flatten_tree(gradients[0]["auxiliary"]).any()
    heads = [flatten_tree((tree["auxiliary"], tree["params"]["classifier"])) for tree in gradients]
    np.testing.assert_allclose(heads[0], heads[1], atol=1e-7)


def test_step_is_adamw_and_its_state_excludes_the_source_extractor(job, compute_gradients):
    step, *arguments = get_step_call(job)
    state, _ = jax.jit(step)(*arguments)
    params = job.initial_state.params
    adamw = optax.adamw(1e-3, weight_decay=0.1, mask=jax.tree.map(lambda x: x.ndim > 1, params))

    @jax.jit
    def apply_adamw(gradients):
        return optax.apply_updates(params, adamw.update(gradients, adamw.init(params), params)[0])

    assert state.params.keys() == {"params", "auxiliary"}
    expected = apply_adamw(compute_gradients(0.3)[0])
    np.testing.assert_allclose(flatten_tree(state.params), flatten_tree(expected), atol=1e-5)


def test_each_epoch_draws_each_row_once_from_any_first_step(job):
    rows = draw_batches(job, 0, 12)
    epochs = rows.reshape(5, 12)
    np.testing.assert_array_equal(np.sort(epochs), np.tile(np.arange(12), (5, 1)))
    assert len(np.unique(epochs, axis=0)) == 5
    np.testing.assert_array_equal(draw_batches(job, 7, 3), rows[7:10])
