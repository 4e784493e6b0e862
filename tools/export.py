"""Writes a trained policy as an ONNX file, which needs neither JAX nor this project to run.

    python tools/export.py runs/mine out=policy.onnx
    python tools/export.py runs/mine/checkpoints/step_5000.msgpack seed=1

The graph takes raw observations and gives actions in the environment's units, at any batch size. It is checked against
the JAX policy before it is written. docs/deploying.md describes its inputs.
"""

import json
import sys
from pathlib import Path
from typing import Any

import jax
import numpy as np
import onnxruntime
from exporting.resizing import resized
from exporting.tracing import Input, PureFunction
from exporting.translation import Graph, element_type
from onnx import checker, helper
from pydantic import BaseModel, Field
from scripts import load_policy

from offline_rl.errors import DivergedError, InputError
from offline_rl.options.cli import run_tool
from offline_rl.options.parsing import parse_into
from offline_rl.runs.checkpoints import Checkpoint
from offline_rl.system import atomic_write

OPSET, IR_VERSION = 18, 8  # ONNX Runtime 1.14 and later
CHECKED_ROWS, MOST_TIES = 32, 2
TOLERANCE = {"float32": 1e-4, "bfloat16": 0.1}  # in units where the action box is ±1. The graph is always float32.


class Options(BaseModel, use_attribute_docstrings=True, extra="forbid"):
    out: str = Field("policy.onnx", min_length=1)
    """The file to write. None is overwritten."""
    seed: int | None = Field(None, ge=0)
    """For a run with several seeds. Unset: the first."""
    script: str | None = None
    """For a run of a fork: the path of its script. Unset: the one that the run names."""


def stored(graph: Graph, part: Input, config: Any) -> str:
    """An input as the data is stored: (batch, frame_stack, ...), at image_size, and measured from its origin."""
    op = graph.op
    x = part.name if config.frame_stack > 1 else op("Unsqueeze", part.name, np.array([1]))
    if part.dtype == np.float64:
        return op("Cast", op("Sub", x, part.origin.astype(np.float64)), to=element_type(np.float32))
    if not (part.image and config.image_size):
        return x
    x = resized(graph, x, 2 + len(part.shape), config.image_size)
    return graph.reshape(x, [graph.batch, config.frame_stack, *part.shape])


def build(function: PureFunction, source: dict[str, Any]) -> Any:
    config, (batch,) = function.config, jax.export.symbolic_shape("batch")
    if taken := {"noise", "action"} & {part.name for part in function.inputs}:
        raise InputError(f"A part of the observation is called {taken.pop()}, which the graph needs as a name.")
    noise = jax.ShapeDtypeStruct((batch, function.noise_size), np.float32)
    graph, traced = Graph(batch, function.inputs[0].name), jax.make_jaxpr(function)(function.frames((batch,)), noise)
    (action,) = graph.add(traced, [*(stored(graph, part, config) for part in function.inputs), "noise"])
    graph.nodes.append(helper.make_node("Identity", [graph.name_of(action)], ["action"]))

    inputs: dict[str, tuple[Any, list]] = {}
    for part in function.inputs:
        open_sides = [f"{part.name}_height", f"{part.name}_width"] if part.image and config.image_size else []
        stack = [config.frame_stack] if config.frame_stack > 1 else []
        inputs[part.name] = part.dtype, ["batch", *stack, *open_sides, *part.shape[len(open_sides) :]]
    if function.noise_size:
        inputs["noise"] = np.float32, ["batch", function.noise_size]
    declared = [
        helper.make_tensor_value_info(name, element_type(dtype), shape) for name, (dtype, shape) in inputs.items()
    ]
    output = helper.make_tensor_value_info(
        "action", element_type(np.float32), ["batch", *traced.out_avals[0].shape[1:]]
    )
    body = helper.make_graph(graph.nodes, "policy", declared, [output], list(graph.constants.values()))
    model = helper.make_model(body, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=IR_VERSION)
    described = {name: dict(dtype=np.dtype(dtype).name, shape=shape) for name, (dtype, shape) in inputs.items()}
    about = dict(inputs=described, frame_stack=config.frame_stack, chunk_length=config.chunk_length, source=source)
    helper.set_model_props(model, {name: json.dumps(value) for name, value in about.items()})
    checker.check_model(model)
    return model


def gaps_of(model: bytes, function: PureFunction) -> np.ndarray:
    """Each row's from the JAX policy, on random observations that are spread as the data's were."""
    config, scale, rng = function.config, function.scale, np.random.default_rng(0)
    lead = (CHECKED_ROWS, config.frame_stack)
    spread = np.where(np.isfinite(scale.std), scale.std, 0)
    vectors = (scale.mean + spread * rng.standard_normal(lead + scale.mean.shape)).reshape(*lead, -1).astype(np.float32)
    parts, feed = [], {"noise": rng.standard_normal((CHECKED_ROWS, function.noise_size), np.float32)}
    for part in function.inputs:
        if part.image:
            raw = values = rng.integers(0, 256, lead + part.shape, np.uint8)
        else:
            values, vectors = np.split(vectors, [np.prod(part.shape, dtype=int)], axis=-1)
            raw = (values.reshape(lead + part.shape) + part.origin.astype(np.float64)).astype(part.dtype)
            values = np.float32(raw - part.origin)
        parts.append(values)
        feed[part.name] = raw if config.frame_stack > 1 else raw[:, 0]
    with jax.default_matmul_precision("highest"):
        expected = np.asarray(jax.jit(function)(parts, feed["noise"]))
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    (found,) = session.run(None, {x.name: feed[x.name] for x in session.get_inputs()})
    half_range = np.where(scale.high > scale.low, (scale.high - scale.low) / 2, 1)
    return (np.abs(found - expected) / half_range).reshape(CHECKED_ROWS, -1).max(axis=1)


def export(arguments: list[str]) -> None:
    run, options = Path(arguments[0]).expanduser(), parse_into(arguments[1:], Options)
    if (out := Path(options.out).expanduser()).exists():
        raise InputError(f"{out} exists. Choose another place with out=.")
    script, policy = load_policy(run, options.seed, options.script)
    if not hasattr(policy, "plan"):
        raise InputError("This fork has release 0.1's shared half. CHANGELOG.md says how to bring it up to date.")
    saved = Checkpoint.read(run, arrays=False)
    seed = saved.seeds[0] if options.seed is None else options.seed
    source = dict(run=str(run), seed=seed) | {name: saved.header[name] for name in ("id", "script", "step")}
    function = PureFunction(script, policy)
    model = build(function, source)
    gaps = gaps_of(model.SerializeToString(), function)
    agree = gaps <= TOLERANCE[policy.config.precision]
    chooses = function.noise_size > policy.config.chunk_length * policy.scale.low.size  # among several samples
    if not np.isfinite(gaps).all() or (~agree).sum() > (MOST_TIES if chooses else 0):
        raise DivergedError(
            f"The graph's actions differ from the policy's by {gaps.max():.2g} of their bounds, so it is not written."
        )
    out.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(out) as file:
        file.write(model.SerializeToString())
    print(f"Wrote {out}, which takes {', '.join(x.name for x in model.graph.input)}.")
    ties = "" if agree.all() else f" In {(~agree).sum()} more, rounding chose another of its samples."
    print(f"In {agree.sum()} random rows it agrees with the policy to {gaps[agree].max():.1g} of the bounds.{ties}")


def main(arguments: list[str]) -> int:
    return run_tool(arguments or ["--help"], export, __doc__, Options)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
