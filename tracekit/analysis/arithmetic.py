"""FLOPs and bytes of one operator call, from its recorded shapes and types."""

import re
from collections.abc import Callable
from functools import lru_cache
from math import prod
from typing import Any

import numpy as np
from msgspec import Struct

Shape = list[int]

# FLOPs for each element, by convention.
NORMALIZATION = 5
NORMALIZATION_BACKWARD = 8

# Operators give C++ names, and collectives torch's own.
_ITEM_BYTES = {
    8: ("double", "long", "long int", "c10::complex<float>", "Double", "Long"),
    4: ("float", "int", "Float", "Int"),
    2: ("c10::Half", "c10::BFloat16", "short int", "short", "Half", "BFloat16", "Short"),
    1: ("bool", "unsigned char", "signed char", "Bool", "Byte", "Char"),
}
_SIZES = {name: size for size, names in _ITEM_BYTES.items() for name in names}
_ELEMENT_WISE = (
    "abs add addcdiv addcmul clamp clamp_max clamp_min cos div elu erf exp gelu gelu_backward "
    "hardswish hardtanh leaky_relu lerp log maximum minimum mul neg pow reciprocal relu rsqrt rsub "
    "sigmoid sigmoid_backward silu silu_backward sin sqrt sub tanh tanh_backward threshold_backward"
)


class Work(Struct, frozen=True):
    """`bytes` reads each input and writes each output once: the least that must move."""

    kind: str
    flops: int
    bytes: int
    dtype: str


class _Call(Struct, frozen=True):
    name: str
    shapes: list[Shape]
    types: list[str]
    values: list[str]

    def work(self, kind: str, flops: float, typed_as: int, made: int) -> Work:
        """`made` counts the elements written, which have the type of input `typed_as`."""
        pairs = zip(self.shapes, self.types, strict=False)
        read = sum(prod(shape) * item_bytes(dtype) for shape, dtype in pairs if item_bytes(dtype))
        dtype = self.types[typed_as]
        return Work(kind, int(flops), read + made * item_bytes(dtype), dtype)

    def numbers(self, position: int) -> list[int]:
        return [int(number) for number in re.findall(r"-?\d+", self.values[position])]


def item_bytes(dtype: str) -> int:
    """0 for what is no tensor, or of an unknown type."""
    return 1 if "Float8" in dtype else _SIZES.get(dtype, 0)


def _matrix_product(call: _Call) -> Work:
    first = int(call.name.startswith(("add", "badd")))
    left, right = call.shapes[first : first + 2]
    columns = right[-1] if len(right) > 1 else 1
    made = prod(left[:-1]) * columns
    return call.work("matrix product", 2 * made * left[-1], first, made)


def _convolution(call: _Call) -> Work:
    image, weight = call.shapes[:2]
    axes = len(weight) - 2
    stride, padding, dilation, extra = ((call.numbers(i) * axes)[:axes] for i in (3, 4, 5, 7))
    sides = zip(image[2:], weight[2:], stride, padding, dilation, extra, strict=True)
    if call.values[6] == "True":  # transposed
        size = prod((n - 1) * s - 2 * p + d * (k - 1) + e + 1 for n, k, s, p, d, e in sides)
        made, positions = image[0] * weight[1] * call.numbers(8)[0] * size, prod(image[2:])
    else:
        positions = prod((n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d, _ in sides)
        made = image[0] * weight[0] * positions
    return call.work("convolution", 2 * image[0] * positions * prod(weight), 0, made)


def _convolution_backward(call: _Call) -> Work:
    gradient, image, weight = call.shapes[:3]
    wanted = [flag == "True" for flag in re.findall("True|False", call.values[10])]
    positions = prod((image if call.values[7] == "True" else gradient)[2:])
    made = prod(image) * wanted[0] + prod(weight) * wanted[1]
    return call.work(
        "convolution", 2 * image[0] * positions * prod(weight) * sum(wanted[:2]), 0, made
    )


def _attention(call: _Call) -> Work:
    backward = call.name.endswith("backward")
    query, key, value = call.shapes[backward : backward + 3]
    if not call.name.startswith("_scaled_dot"):  # these take (batch, position, head, feature)
        query, key, value = ([b, h, s, d] for b, s, h, d in (query, key, value))
    rows, columns = query[-2], key[-2]
    pairs = rows * columns
    # The causal flag is the first boolean after the dropout probability.
    after = next((i for i, text in enumerate(call.values) if "." in text), len(call.values))
    if next((v for v in call.values[after:] if v in ("True", "False")), None) == "True":
        pairs -= min(rows, columns) * (2 * columns - min(rows, columns) - 1) // 2
    # Backward recomputes the scores, then makes four products.
    depth = 3 * query[-1] + 2 * value[-1] if backward else query[-1] + value[-1]
    made = prod(query) + prod(key) + prod(value) if backward else prod(query[:-1]) * value[-1]
    return call.work("attention", 2 * prod(query[:-2]) * pairs * depth, 0, made)


def _element_wise(call: _Call) -> Work:
    made = prod(np.broadcast_shapes(*map(tuple, call.shapes)))
    return call.work("element-wise", made, 0, made)


def _normalization(call: _Call) -> Work:
    """Normalizations and softmax read and write their input's size, with a few passes over it."""
    made = prod(call.shapes[0])
    backward = "backward" in call.name and "softmax" not in call.name
    return call.work(
        "element-wise", made * (NORMALIZATION_BACKWARD if backward else NORMALIZATION), 0, made
    )


def _uncountable(call: _Call) -> None:
    """Fused matrix products whose shapes do not tell the work."""


_FORMULAS: list[tuple[str, Callable[[_Call], Work | None]]] = [
    (r"(mkldnn|_cudnn|miopen)_rnn.*|.*grouped_mm|_weight_int\dpack_mm.*|addbmm", _uncountable),
    ("mm|bmm|addmm|baddbmm|mv|addmv|dot|_scaled_mm|_int_mm", _matrix_product),
    (r"(native|cudnn|miopen)_(batch|layer|group)_norm(_backward)?", _normalization),
    (r"_(log_)?softmax(_backward_data)?", _normalization),
    ("convolution", _convolution),
    ("convolution_backward", _convolution_backward),
    (r"_scaled_dot_product_(flash|efficient|cudnn)_attention(_for_cpu)?(_backward)?", _attention),
    ("_(flash|efficient)_attention_(forward|backward)", _attention),
    (f"({_ELEMENT_WISE.replace(' ', '|')})_?", _element_wise),
]


@lru_cache(maxsize=4096)
def formula(name: str) -> Callable[[_Call], Work | None] | None:
    return next((f for pattern, f in _FORMULAS if re.fullmatch(f"aten::(?:{pattern})", name)), None)


def work_of(name: str, detail: dict[str, Any]) -> Work | None:
    """None if there is no formula for the operator, or its arguments were not recorded in full."""
    count = formula(name)
    if count is None or "Input Dims" not in detail:
        return None
    arguments = (detail.get(key, []) for key in ("Input Dims", "Input type", "Concrete Inputs"))
    try:
        work = count(_Call(name.removeprefix("aten::"), *arguments))
    except (ValueError, IndexError, TypeError, ZeroDivisionError):
        return None
    return work if work and 0 < work.bytes < 1 << 62 and 0 <= work.flops < 1 << 62 else None
