"""What differs between devices: where arrays live, the compiler's options, and the precision of products."""

import os
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from typing import Any

import jax
import platformdirs

QUICK_TO_COMPILE = {"xla_backend_optimization_level": 0}
"""Compiler options for code that runs so seldom that optimising it would take longer."""

CPU_LOOP = {
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",  # Its sums slow layer norm down.
    "xla_cpu_prefer_vector_width": 512,
    "xla_backend_optimization_level": 1,  # as fast as the default, and quicker to compile
}

PORTABLE = ContextVar("portable", default=False)
"""Set it to trace for another runtime, without the layers that are tuned for XLA on a CPU."""


@jax.tree_util.register_static
class Static(int):
    """A number that jit compiles in, instead of passing it as an array."""


def on_cpu() -> bool:
    """An accelerator waits for the host at a branch, and in a loop whose length is not compiled in. A CPU does not."""
    return jax.default_backend() == "cpu" and not PORTABLE.get()


def true_float32() -> AbstractContextManager:
    """Trace under this. A TPU would otherwise round the inputs of float32 products to bfloat16."""
    chosen = jax.config.jax_default_matmul_precision is not None
    return jax.default_matmul_precision("highest") if jax.default_backend() == "tpu" and not chosen else nullcontext()


def loop_options() -> dict[str, Any]:
    """Compiler options for the training loop on the backend in use. They yield to XLA_FLAGS."""
    options = CPU_LOOP if on_cpu() else {}
    return {name: value for name, value in options.items() if name not in os.environ.get("XLA_FLAGS", "")}


def keep_compiled_code() -> None:
    """Lets a repeated command skip compiling, unless the user has set up JAX's cache. Its keys include the hardware."""
    if jax.config.jax_compilation_cache_dir is None:
        jax.config.update("jax_compilation_cache_dir", platformdirs.user_cache_dir("offline-rl-jax"))
        jax.config.update("jax_compilation_cache_max_size", 2**30)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)


def seed_mesh(n_seeds: int) -> jax.sharding.Mesh:
    """As many devices as share the seeds evenly, along an axis called "seeds"."""
    n = max(n for n in range(1, jax.local_device_count() + 1) if n_seeds % n == 0)
    return jax.sharding.Mesh(jax.local_devices()[:n], ("seeds",))


def placement(n_seeds: int, *split: str) -> Any:
    return jax.NamedSharding(seed_mesh(n_seeds), jax.P(*split)) if n_seeds > 1 else jax.local_devices()[0]


def split_by_seed[Tree](tree: Tree, n_seeds: int) -> Tree:
    """Gives each device its seeds' part of every array's first axis."""
    return jax.device_put(tree, placement(n_seeds, "seeds"))


def on_every_device[Tree](tree: Tree, n_seeds: int) -> Tree:
    """Gives each device one copy of each array, however often the tree holds it."""
    arrays = {id(x): x for x in jax.tree.leaves(tree)}
    placed = jax.device_put(arrays, placement(n_seeds))
    return jax.tree.map(lambda x: placed[id(x)], tree)


def describe_devices(n_seeds: int) -> str:
    devices = seed_mesh(n_seeds).devices
    return devices[0].device_kind if len(devices) == 1 else f"{len(devices)} x {devices[0].device_kind}"
