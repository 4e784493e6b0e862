"""Runs JAX one operation at a time, for debug=true."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax


@contextmanager
def eager(enabled: bool) -> Iterator[None]:
    """Compiles nothing, and lets `float(x)` and `f"{x:.2f}"` read a value that is being differentiated.

    JAX refuses those two since they would cut a gradient, and has no option to allow them.
    """
    if not enabled:
        yield
        return
    tracer: Any = jax.core.Tracer
    to_float, to_text = tracer.__float__, tracer.__format__
    tracer.__float__ = lambda self: float(self.item())
    tracer.__format__ = lambda self, spec: format(self.item(), spec) if spec else str(self)
    try:
        with jax.disable_jit():
            yield
    finally:
        tracer.__float__, tracer.__format__ = to_float, to_text
