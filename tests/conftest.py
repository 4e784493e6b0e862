import gc
import os

gc.set_threshold(100_000)  # Tracing makes many objects and few cycles.

# Tests spend their time compiling tiny programs, which is several times quicker without optimisation.
os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_backend_optimization_level=0"
os.environ["JAX_PLATFORMS"] = "cpu"

import jax
import pytest


@pytest.fixture(scope="session", autouse=True)
def compilation_cache(tmp_path_factory):
    """Runs that differ only in their output, and the processes that tests start, share their compiled code."""
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(tmp_path_factory.mktemp("compiled")))
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.1"
    jax.config.update("jax_compilation_cache_dir", os.environ["JAX_COMPILATION_CACHE_DIR"])
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """No test writes into the checkout or into the user's caches."""
    monkeypatch.chdir(tmp_path)
    for variable in ("MINARI_DATASETS_PATH", "D4RL_DATASET_DIR", "XDG_CACHE_HOME"):
        monkeypatch.setenv(variable, str(tmp_path / variable.lower()))


@pytest.fixture(scope="module", autouse=True)
def free_compiled_code():
    """Linux aborts a process that holds 65,530 memory maps, and each compiled kernel takes a few."""
    yield
    jax.clear_caches()
