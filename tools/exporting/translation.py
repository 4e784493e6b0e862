"""Translates a traced JAX function into ONNX nodes. Its one symbolic dimension is the batch size.

jax2onnx imports flax.nnx, which the pinned flax and jax cannot import. Policies need few operations.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal
from onnx import helper, numpy_helper

from offline_rl.errors import InputError

type Value = str | np.ndarray  # a tensor's name, or a constant

SAME = dict(
    add="Add", add_any="Add", sub="Sub", mul="Mul", div="Div", neg="Neg", max="Max", min="Min", pow="Pow", abs="Abs",
    sign="Sign", exp="Exp", log="Log", tanh="Tanh", atanh="Atanh", logistic="Sigmoid", sqrt="Sqrt", erf="Erf",
    sin="Sin", cos="Cos", floor="Floor", ceil="Ceil", eq="Equal", lt="Less", le="LessOrEqual", gt="Greater",
    ge="GreaterOrEqual", stop_gradient="Identity", copy="Identity", **{"and": "And", "or": "Or", "not": "Not"},
)  # fmt: skip
CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr", "remat2": "jaxpr"}
REDUCTIONS = dict(reduce_sum="ReduceSum", reduce_max="ReduceMax", reduce_min="ReduceMin", reduce_prod="ReduceProd")


def element_type(dtype: Any) -> int:
    """Runtimes seldom multiply bfloat16, so it stays float32."""
    return helper.np_dtype_to_tensor_dtype(np.dtype(np.float32 if str(dtype) == "bfloat16" else dtype))


class Graph:
    def __init__(self, batch: Any, first_input: str) -> None:
        self.nodes: list[Any] = []
        self.constants: dict[tuple, Any] = {}
        self.batch, self.batch_size = batch, self.op("Shape", first_input, end=1)

    def op(self, kind: str, *inputs: Value, **attributes: Any) -> str:
        name = f"{kind}:{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, [self.name_of(x) for x in inputs], [name], **attributes))
        return name

    def name_of(self, value: Value) -> str:
        if isinstance(value, str):
            return value
        value = value.astype(helper.tensor_dtype_to_np_dtype(element_type(value.dtype)))
        if (key := (value.dtype, value.shape, value.tobytes())) not in self.constants:
            self.constants[key] = numpy_helper.from_array(value, f"constant:{len(self.constants)}")
        return self.constants[key].name

    def sizes(self, dimensions: Sequence[Any]) -> Value:
        """Each is a number, or a multiple of the batch size."""
        fixed = np.array([0 if jax.export.is_symbolic_dim(n) else n for n in dimensions], np.int64)
        times = np.array([n // self.batch if jax.export.is_symbolic_dim(n) else 0 for n in dimensions], np.int64)
        return self.op("Add", self.op("Mul", self.batch_size, times), fixed) if times.any() else fixed

    def reshape(self, x: Value, shape: Sequence[Any]) -> str:
        if sum(map(jax.export.is_symbolic_dim, shape)) == 1 and 0 not in shape:  # This needs no arithmetic at run time.
            shape = [-1 if jax.export.is_symbolic_dim(n) else n for n in shape]
        return self.op("Reshape", x, self.sizes(shape), allowzero=1)

    def transpose(self, x: Value, order: Sequence[int]) -> Value:
        return x if list(order) == sorted(order) else self.op("Transpose", x, perm=list(order))

    def add(self, jaxpr: Any, inputs: Sequence[Value]) -> list[Value]:
        """Adds what the outputs need. Whatever does not depend on the inputs is computed now."""
        constants = [np.asarray(x) for x in getattr(jaxpr, "consts", [])]
        jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
        known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))

        def value_of(variable: Any) -> Value:
            return np.asarray(variable.val, variable.aval.dtype) if isinstance(variable, Literal) else known[variable]

        needed, equations = {x for x in jaxpr.outvars if not isinstance(x, Literal)}, []
        for equation in reversed(jaxpr.eqns):
            if not needed.isdisjoint(equation.outvars):
                needed |= {x for x in equation.invars if not isinstance(x, Literal)}
                equations.append(equation)
        for equation in reversed(equations):
            results = self.equation(equation, [value_of(x) for x in equation.invars])
            known.update(zip(equation.outvars, results if isinstance(results, list) else [results], strict=True))
        return [value_of(x) for x in jaxpr.outvars]

    def equation(self, equation: Any, x: list[Value]) -> Any:
        name, p = equation.primitive.name, equation.params
        shapes, out = [variable.aval.shape for variable in equation.invars], equation.outvars[0].aval
        if name in CALLS:
            return self.add(p[CALLS[name]], x)
        if name.startswith(("random_", "threefry")):
            raise InputError(
                "act draws random numbers that cannot be exported: only jax.random.normal and uniform can."
            )
        if not any(isinstance(value, str) for value in x) and not any(map(jax.export.is_symbolic_dim, out.shape)):
            results = equation.primitive.bind(*x, **p)
            return [*map(np.asarray, results)] if equation.primitive.multiple_results else np.asarray(results)
        if name in SAME:
            return self.op(SAME[name], *x)
        one, op = np.ones((), out.dtype), self.op
        match name:
            case "ne":
                return op("Not", op("Equal", *x))
            case "rsqrt":
                return op("Reciprocal", op("Sqrt", *x))
            case "expm1":
                return op("Sub", op("Exp", *x), one)
            case "log1p":
                return op("Log", op("Add", *x, one))
            case "erfc":
                return op("Sub", one, op("Erf", *x))
            case "square" | "integer_pow":
                return op("Pow", *x, np.array(p.get("y", 2), out.dtype))
            case "clamp":
                return op("Min", op("Max", x[1], x[0]), x[2])
            case "select_n" if len(x) == 3 and equation.invars[0].aval.dtype == bool:
                return op("Where", x[0], x[2], x[1])
            case "convert_element_type":
                return op("Cast", *x, to=element_type(out.dtype))
            case "reshape" | "squeeze" if p.get("dimensions") is None or name == "squeeze":
                return self.reshape(x[0], out.shape)
            case "transpose":
                return self.transpose(x[0], p["permutation"])
            case "broadcast_in_dim":
                kept = dict(zip(p["broadcast_dimensions"], shapes[0], strict=True))
                shape = tuple(kept.get(axis, 1) for axis in range(out.ndim))
                spread = self.reshape(x[0], shape)
                return spread if shape == out.shape else op("Expand", spread, self.sizes(out.shape))
            case "concatenate":
                return op("Concat", *x, axis=p["dimension"])
            case "stack":
                return op("Concat", *(op("Unsqueeze", part, np.array([p["axis"]])) for part in x), axis=p["axis"])
            case "unstack":
                return [op("Gather", x[0], np.array(i), axis=p["axis"]) for i in range(len(equation.outvars))]
            case "split":
                edges = np.cumsum([0, *p["sizes"]])[:, None]
                return [op("Slice", x[0], a, b, np.array([p["axis"]])) for a, b in zip(edges, edges[1:], strict=False)]
            case "slice":
                limits = self.sizes(p["start_indices"]), self.sizes(p["limit_indices"])
                return op("Slice", x[0], *limits, np.arange(out.ndim), np.array(p["strides"] or [1] * out.ndim))
            case _ if name in REDUCTIONS:
                return op(REDUCTIONS[name], x[0], np.array(p["axes"], np.int64), keepdims=0, noop_with_empty_axes=1)
            case "argmax" | "argmin":
                place = op("ArgMax" if name == "argmax" else "ArgMin", *x, axis=p["axes"][0], keepdims=0)
                return op("Cast", place, to=element_type(out.dtype))
            case "dot_general":
                return self.product(x, shapes, p["dimension_numbers"], out.shape)
            case "conv_general_dilated" if out.ndim == 4 and {*p["lhs_dilation"], p["batch_group_count"]} == {1}:
                return self.convolution(x, p)
            case "reduce_window_max" if {*p["base_dilation"], *p["window_dilation"]} == {1}:
                return self.pooling(x[0], shapes[0], p)
            case "gather" if all(size in (1, whole) for size, whole in zip(p["slice_sizes"], shapes[0], strict=True)):
                return self.gather(x, shapes, p, out.shape)
        where = equation.source_info.traceback
        frames = [f for f in (where.frames if where else []) if "site-packages" not in f.file_name]
        place = f" ({frames[0].file_name}, line {frames[0].line_num})" if frames else ""
        raise InputError(f"act uses the operation {name}{place}, which cannot be exported.")

    def product(self, x: list[Value], shapes: list[tuple], numbers: Any, out: tuple) -> str:
        (summed_a, summed_b), (batch_a, batch_b) = numbers
        if len(shapes[1]) == 2 and (summed_a, summed_b, batch_a) == ((len(shapes[0]) - 1,), (0,), ()):
            return self.op("MatMul", *x)
        free_a = [axis for axis in range(len(shapes[0])) if axis not in (*summed_a, *batch_a)]
        free_b = [axis for axis in range(len(shapes[1])) if axis not in (*summed_b, *batch_b)]
        operands = []
        for value, shape, groups in zip(
            x, shapes, [(batch_a, free_a, summed_a), (batch_b, summed_b, free_b)], strict=True
        ):
            ordered = self.transpose(value, [axis for group in groups for axis in group])
            operands.append(self.reshape(ordered, [math.prod(shape[axis] for axis in group) for group in groups]))
        return self.reshape(self.op("MatMul", *operands), out)

    def convolution(self, x: list[Value], p: dict) -> Value:
        images, kernel, result = p["dimension_numbers"]
        sizes = dict(
            strides=p["window_strides"], dilations=p["rhs_dilation"], pads=np.ravel(p["padding"], "F").tolist()
        )
        maps = self.op(
            "Conv", self.transpose(x[0], images), self.transpose(x[1], kernel), group=p["feature_group_count"], **sizes
        )
        return self.transpose(maps, np.argsort(result).tolist())

    def pooling(self, x: Value, shape: tuple, p: dict) -> Value:
        """Over two neighbouring axes, with the channels after them."""
        *lead, height, width, channels = shape
        if {*p["window_dimensions"][:-3], p["window_dimensions"][-1]} != {1}:
            raise InputError("act pools over other axes than an image's two, which cannot be exported.")
        images = self.transpose(self.reshape(x, [math.prod(lead), height, width, channels]), [0, 3, 1, 2])
        window, strides, pads = (p[name][-3:-1] for name in ("window_dimensions", "window_strides", "padding"))
        pooled = self.op("MaxPool", images, kernel_shape=window, strides=strides, pads=np.ravel(pads, "F").tolist())
        sides = [
            (n + sum(pad) - k) // step + 1
            for n, pad, k, step in zip((height, width), pads, window, strides, strict=True)
        ]
        return self.reshape(self.transpose(pooled, [0, 2, 3, 1]), [*lead, *sides, channels])

    def gather(self, x: list[Value], shapes: list[tuple], p: dict, out: tuple) -> Value:
        """Where each axis is indexed by a number, or taken whole."""
        numbers, operand = p["dimension_numbers"], shapes[0]
        batch, indexed, theirs = (
            numbers.operand_batching_dims,
            numbers.start_index_map,
            numbers.start_indices_batching_dims,
        )
        whole = [axis for axis in range(len(operand)) if axis not in (*batch, *indexed)]
        if (
            list(theirs) != list(range(len(theirs)))
            or any(p["slice_sizes"][axis] != 1 for axis in indexed)
            or any(p["slice_sizes"][axis] != operand[axis] for axis in whole)
        ):
            raise InputError("act uses a form of the operation gather that cannot be exported.")
        places = self.op("Cast", x[1], to=element_type(np.int64))
        taken = self.op("GatherND", self.transpose(x[0], [*batch, *indexed, *whole]), places, batch_dims=len(batch))
        order = [axis for axis in range(len(out)) if axis not in numbers.offset_dims] + list(numbers.offset_dims)
        return self.transpose(self.reshape(taken, [out[axis] for axis in order]), np.argsort(order).tolist())
