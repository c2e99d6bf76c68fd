import contextlib
import gc
import io
import itertools
import os
from pathlib import Path

import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache
from threadpoolctl import threadpool_limits

import csi2q_jax
from csi2q_jax.cli import main
from csi2q_jax.cli.process import configure_gpu_environment, disable_blas_threads
from csi2q_jax.inference.execution import defer_compilation
from tests.simulated_site import ENROLLED_COUNT, TRAIN_LOCATIONS, Site

# Compilation dominates the suite's time. Subprocesses inherit these flags.
os.environ["XLA_FLAGS"] = (
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true "
    "--xla_cpu_parallel_codegen_split_count=1 "
    f"--xla_backend_extra_options=xla_cpu_disable_tiled_emitter= {os.environ.get('XLA_FLAGS', '')}"
)
# Each worker has one core, on which idle BLAS threads would spin. NumPy is already imported.
disable_blas_threads()
threadpool_limits(1, "blas")
gc.set_threshold(200_000)
configure_gpu_environment()
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_traceback_in_locations_limit", 0)

TINY_SETTINGS = {
    "report": False,
    "simulator.devices": 3,
    "simulator.strangers": 1,
    "simulator.places": 8,
    "simulator.frames": 20,
    "model.channels": 4,
    "model.residual_width": 32,
    "model.embedding": 16,
    "train.epochs": 1,
    "train.min_steps": 200,
    "train.batch_size": 30,
    "auxiliary.weight": 0.3,
    "auxiliary.devices": 4,
    "auxiliary.places": 2,
    "auxiliary.frames": 20,
}


def pytest_collection_finish():
    """Imported modules stay until the end, so the garbage collector need not visit them."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def isolated_cache_directory(tmp_path_factory, worker_id):
    """All processes share one compilation cache: JAX_COMPILATION_CACHE_DIR, or a new one."""
    root = tmp_path_factory.getbasetemp()
    new_directory = (root if worker_id == "master" else root.parent) / "compiled"
    directory = os.environ.get("JAX_COMPILATION_CACHE_DIR", str(new_directory))
    jax.config.update("jax_compilation_cache_dir", directory)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    compilation_cache.reset_cache()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("JAX_COMPILATION_CACHE_DIR", directory)
        patch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
        yield


@pytest.fixture
def deferred_compilation():
    """Interprets inference, for a test of training whose network no other test would reuse."""
    with defer_compilation(10**7):
        yield


@pytest.fixture(scope="session")
def shared_data():
    directory = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("../shared/data does not exist")
    return directory


@pytest.fixture(scope="session")
def run_command():
    """Returns a function that runs `csi2q` in this process and returns its standard output."""

    def run(*arguments):
        with contextlib.redirect_stdout(io.StringIO()) as output:
            try:
                exit_status = main([str(argument) for argument in arguments])
            except SystemExit as error:  # argparse exits after --help and --version.
                exit_status = error.code
        assert exit_status == 0
        return output.getvalue()

    return run


@pytest.fixture(scope="session")
def tiny_settings():
    return dict(TINY_SETTINGS)


@pytest.fixture(scope="session")
def tiny_run(tmp_path_factory):
    """A small version of the default config, on three simulated devices and an unknown one."""
    config = csi2q_jax.load_config("default", TINY_SETTINGS)
    return csi2q_jax.train_and_evaluate(config, tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def captured_site(tmp_path_factory):
    """Nexmon captures of four simulated devices. Two more devices are unknown."""
    site = Site(tmp_path_factory.mktemp("site"))
    for device, location in itertools.product(range(ENROLLED_COUNT), TRAIN_LOCATIONS):
        path = site.directory / f"train/radio{device}/{location}.pcap"
        site.write_capture(path, device, [location])
    return site


@pytest.fixture(scope="session")
def site(captured_site):
    """`captured_site` with a model that is trained on it."""
    config = csi2q_jax.load_config("fast", captured_site.overrides)
    run = csi2q_jax.train_and_evaluate(config, captured_site.model_path.parent)
    captured_site.model = run.model
    return captured_site


@pytest.fixture(scope="session")
def logit_model(captured_site):
    """The network of `site` with the paper's OpenMax scorer."""
    openmax = {"openmax.space": "logits", "openmax.validation_fraction": 0}
    config = csi2q_jax.load_config("fast", captured_site.overrides | openmax)
    return csi2q_jax.train_and_evaluate(config, captured_site.directory / "logits").model
