"""Pillow's bilinear resizing as ONNX nodes, to the last bit. ONNX's own Resize rounds 1% of the pixels otherwise."""

import numpy as np

from exporting.translation import Graph, element_type

ONE = 2.0**22  # Pillow's weights are whole numbers, in this unit.


def resized(graph: Graph, images: str, rank: int, size: int) -> str:
    """Of bytes, whose third and fourth axes are the height and the width."""
    for axis in (3, 2):
        order = [axis, *(other for other in range(rank) if other != axis)]
        shorter = along_first_axis(graph, graph.op("Transpose", images, perm=order), size)
        images = graph.op("Transpose", shorter, perm=np.argsort(order).tolist())
    return images


def along_first_axis(graph: Graph, x: str, size: int) -> str:
    """Each new pixel is a mean of the old ones near it, weighted by a triangle."""

    def op(kind: str, *inputs: str | float | np.ndarray, **attributes: int) -> str:
        return graph.op(kind, *(x if isinstance(x, str) else np.asarray(x) for x in inputs), **attributes)

    def cast(x: str, dtype: type) -> str:
        return op("Cast", x, to=element_type(dtype))

    length = cast(op("Squeeze", op("Shape", x, end=1)), np.float64)
    scale = op("Div", length, float(size))
    reach, centres = op("Max", scale, 1.0), op("Mul", np.arange(size)[:, None] + 0.5, scale)
    first = op("Max", op("Floor", op("Add", op("Sub", centres, reach), 0.5)), 0.0)
    places = op("Add", first, op("Range", 0.0, op("Add", op("Mul", op("Ceil", reach), 2.0), 1.0), 1.0))  # (size, taps)
    distances = op("Abs", op("Mul", op("Add", op("Sub", places, centres), 0.5), op("Div", 1.0, reach)))
    weights = op("Mul", op("Max", op("Sub", 1.0, distances), 0.0), cast(op("Less", places, length), np.float64))
    weights = op("Div", weights, op("ReduceSum", weights, np.array([1])))
    weights = op("Unsqueeze", op("Floor", op("Add", op("Mul", weights, ONE), 0.5)), np.array([1]))

    rows = op("Gather", op("Flatten", x, axis=1), cast(op("Min", places, op("Sub", length, 1.0)), np.int64))
    sums = op("MatMul", weights, cast(rows, np.float64))
    pixels = cast(op("Min", op("Floor", op("Div", op("Add", sums, ONE / 2), ONE)), 255.0), np.uint8)
    return op("Reshape", pixels, op("Concat", np.array([size]), op("Shape", x, start=1), axis=0))
