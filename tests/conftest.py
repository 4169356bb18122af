import gc
import os

os.environ.setdefault("NO_GCE_CHECK", "true")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
# Idle threads would spin on the cores that other tests need.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")

import hypothesis
import jax
import pytest

from tests.support import JAX_VERSION, on_cpu, xla_flags

os.environ.setdefault("TREEKIT_XLA", "unoptimised")
# Set before JAX starts a backend: the sharding tests need several devices.
os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " " + xla_flags(devices=4)
# Before 0.6, XLA crashes on a cached fused step that donates its state.
if JAX_VERSION >= (0, 6) and (folder := os.environ.get("TOX_ENV_DIR")):
    # Not through the environment: child processes that share arrays hang on cached programs.
    jax.config.update("jax_compilation_cache_dir", os.path.join(folder, "compiled"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)

hypothesis.settings.register_profile(
    "treekit",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=50,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("treekit")


def pytest_configure():
    gc.set_threshold(20_000)  # Importing and tracing make many objects, and little garbage.


def pytest_collection_finish():
    gc.freeze()  # Else each full collection visits all of PyTorch's and TensorFlow's objects.


@pytest.fixture(autouse=True, scope="module")
def _freeze_what_is_left():
    """Later collections needn't visit what a module has imported, or left in JAX's caches."""
    yield
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("cpu") and not on_cpu():
        pytest.skip("JAX's default device is not a CPU")


@pytest.fixture(autouse=True)
def _strict_promotion(request):
    standard = request.node.get_closest_marker("standard_promotion")
    with (
        jax.numpy_dtype_promotion("standard" if standard else "strict"),
        jax.numpy_rank_promotion("allow" if standard else "raise"),
    ):
        yield
