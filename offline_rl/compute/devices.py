"""What differs between devices: where arrays live, the compiler's options, and the precision of products."""

import os
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax

QUICK_TO_COMPILE = {"xla_backend_optimization_level": 0}
"""Compiler options for code that runs so seldom that optimising it would take longer."""

CPU_LOOP = {
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",  # Its sums slow layer norm down.
    "xla_cpu_prefer_vector_width": 512,
    "xla_backend_optimization_level": 1,  # as fast as the default, and quicker to compile
}


@jax.tree_util.register_static
class Static(int):
    """A number that jit compiles in, instead of passing it as an array."""


def on_cpu() -> bool:
    """An accelerator waits for the host at a branch, and in a loop whose length is not compiled in. A CPU does not."""
    return jax.default_backend() == "cpu"


def true_float32() -> AbstractContextManager:
    """Trace under this. A TPU would otherwise round the inputs of float32 products to bfloat16."""
    chosen = jax.config.jax_default_matmul_precision is not None
    return jax.default_matmul_precision("highest") if jax.default_backend() == "tpu" and not chosen else nullcontext()


def loop_options() -> dict[str, Any]:
    """Compiler options for the training loop on the backend in use. They yield to XLA_FLAGS."""
    options = CPU_LOOP if on_cpu() else {}
    return {name: value for name, value in options.items() if name not in os.environ.get("XLA_FLAGS", "")}


def seed_mesh(n_seeds: int) -> jax.sharding.Mesh:
    """As many devices as share the seeds evenly, along an axis called "seeds"."""
    n = max(n for n in range(1, jax.local_device_count() + 1) if n_seeds % n == 0)
    return jax.sharding.Mesh(jax.local_devices()[:n], ("seeds",))


def split_by_seed[Tree](tree: Tree, n_seeds: int) -> Tree:
    """Gives each device its seeds' part of every array's first axis."""
    return jax.device_put(tree, jax.NamedSharding(seed_mesh(n_seeds), jax.P("seeds")))


def on_every_device[Tree](tree: Tree, n_seeds: int) -> Tree:
    """Gives each device one copy of each array, however often the tree holds it."""
    arrays = {id(x): x for x in jax.tree.leaves(tree)}
    placed = jax.device_put(arrays, jax.NamedSharding(seed_mesh(n_seeds), jax.P()))
    return jax.tree.map(lambda x: placed[id(x)], tree)


def describe_devices(n_seeds: int) -> str:
    devices = seed_mesh(n_seeds).devices
    return devices[0].device_kind if len(devices) == 1 else f"{len(devices)} x {devices[0].device_kind}"
