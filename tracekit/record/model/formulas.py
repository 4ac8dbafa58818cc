"""The arithmetic of one operator call, from the shapes of its arguments and results."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from tracekit.analysis.arithmetic import NORMALIZATION, NORMALIZATION_BACKWARD


class Work(NamedTuple):
    macs: int = 0
    elementwise: int = 0


Args = Sequence[Any]
Formula = Callable[[Args, Any], Work]

# FLOPs per element. These are conventions, the same whichever kernel does the work.
SOFTMAX = 5
FIXED_NORMALIZATION = 2
SCORE = 1 + SOFTMAX

# Operators that only make, move, select or inspect values. Views are told by their schemas.
_FREE = """
    empty empty_like empty_strided empty_permuted new_empty new_empty_strided zeros zeros_like
    new_zeros ones ones_like new_ones full full_like new_full scalar_tensor arange linspace eye
    fill zero rand rand_like randn randn_like randint randint_like randperm random bernoulli uniform
    normal exponential multinomial clone copy _to_copy _unsafe_view lift_fresh_copy resize set
    record_stream _pin_memory is_pinned _local_scalar_dense is_same_size _assert_async
    cat stack repeat repeat_interleave flip roll tril triu diag_embed unsafe_split
    unsafe_split_with_sizes split_with_sizes_copy constant_pad_nd reflection_pad1d reflection_pad2d
    reflection_pad3d replication_pad1d replication_pad2d replication_pad3d pixel_shuffle
    pixel_unshuffle channel_shuffle im2col index _unsafe_index index_select gather embedding
    masked_select masked_scatter nonzero index_put _index_put_impl index_copy scatter
    select_backward slice_backward diagonal_backward as_strided_scatter select_scatter slice_scatter
    upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact2d
    _pack_padded_sequence _nested_tensor_from_mask _nested_tensor_from_mask_left_aligned
    to_padded_tensor sym_size sym_stride sym_numel sym_storage_offset size stride dim numel
    is_contiguous sort topk histc bincount _foreach_copy
"""
_FREE_NAMESPACES = {"profiler", "prim", "c10d", "_c10d_functional", "fsdp", "inductor"}


def registered_work(operator: Any, args: Args, kwargs: dict[str, Any], out: Any) -> Work | None:
    """What `FlopCounterMode` counts, with the formulas that users and libraries gave it."""
    formula = flop_registry.get(getattr(operator, "overloadpacket", operator))
    return None if formula is None else Work(formula(*args, **kwargs, out_val=out) // 2)


@cache
def formula_for(operator: OpOverload) -> Formula | None:
    """Covers what `FlopCounterMode` leaves out or gets wrong, and the element-wise work."""
    if operator.namespace in _FREE_NAMESPACES:
        return _free
    if operator.namespace != "aten":
        return None
    name = operator.overloadpacket.__name__.removesuffix("_")
    if name in _FORMULAS:
        return _FORMULAS[name]
    if torch.Tag.inplace_view in operator.tags or (operator.is_view and not is_composite(operator)):
        return _free
    return _per_output(1) if _is_pointwise(name) else None


def is_composite(operator: OpOverload) -> bool:
    return bool(
        operator.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)
    )


def _is_pointwise(name: str) -> bool:
    """torch tags only some forms of an operator: `gelu`, but neither `gelu_` nor `gelu.out`."""
    packet = getattr(torch.ops.aten, name, None)
    return packet is not None and any(
        torch.Tag.pointwise in getattr(packet, overload).tags for overload in packet.overloads()
    )


def _first(out: Any) -> Tensor:
    first: Tensor = out if isinstance(out, Tensor) else out[0]
    return first


def has_floats(*values: Any) -> bool:
    return any(
        isinstance(leaf, Tensor) and (leaf.is_floating_point() or leaf.is_complex())
        for leaf in tree_leaves(values)
    )


def _free(args: Args, out: Any) -> Work:
    return Work()


def _per_output(flops: int) -> Formula:
    return lambda args, out: Work(0, flops * _first(out).numel() * has_floats(args, out))


def _per_input(flops: int, position: int = 0) -> Formula:
    return lambda args, out: Work(0, flops * args[position].numel() * has_floats(args))


def _product(args: Args, out: Tensor, *, biased: bool) -> Work:
    left, right = args[1:3] if biased else args[:2]
    if left.layout != torch.strided or right.layout != torch.strided:
        raise NotImplementedError("The work of a sparse product depends on its values.")
    columns = right.shape[-1] if right.dim() > 1 else 1
    return Work(left.numel() * columns, out.numel() * biased)


def _grouped_product(args: Args, out: Tensor) -> Work:
    """The experts of a mixture. A two-dimensional operand is shared out among the groups."""
    left, right = args[:2]
    if left.dim() > right.dim():
        return Work(right.numel() * left.shape[-2])
    return Work(left.numel() * right.shape[-1])


def _convolution_macs(source: Tensor, weight: Tensor, result: Tensor, transposed: bool) -> int:
    return (source if transposed else result).numel() * prod(weight.shape[1:])


def _convolution(args: Args, out: Tensor) -> Work:
    macs = _convolution_macs(args[0], args[1], out, args[6])
    return Work(macs, out.numel() * (args[2] is not None))


def _convolution_backward(args: Args, out: Any) -> Work:
    """Each gradient costs one forward pass. torch's formula overlooks groups for the weight's."""
    gradient, source, weight = args[:3]
    of_source, of_weight, of_bias = args[10]
    macs = _convolution_macs(source, weight, gradient, args[7])
    return Work(macs * (of_source + of_weight), gradient.numel() * of_bias)


def _attention(args: Args, out: Any) -> Work:
    query, key, value = args[:3]
    scores = prod(query.shape[:-1]) * key.shape[-2]
    return Work(scores * (query.shape[-1] + value.shape[-1]), SCORE * scores)


def _attention_backward(args: Args, out: Any) -> Work:
    """As unfused attention does it: the scores that a fused kernel forms again are left out."""
    forward = _attention(args[1:], None)
    return Work(2 * forward.macs, forward.elementwise)


def _lengths(batch: Tensor) -> list[int]:
    if batch.is_nested:
        return [sequence.shape[0] for sequence in batch.unbind()]
    return [batch.shape[1]] * batch.shape[0]


def _multi_head_attention(args: Args, out: Any) -> Work:
    query, key, _, width, heads = args[:5]
    projected = 2 * (query.numel() + key.numel())
    pairs = sum(q * k for q, k in zip(_lengths(query), _lengths(key), strict=True))
    return Work((projected + 2 * pairs) * width, projected + SCORE * heads * pairs)


def _encoder_layer(args: Args, out: Any) -> Work:
    source, width, heads = args[:3]
    attention = _multi_head_attention((source, source, source, width, heads), None)
    hidden = source.numel() // width * args[14].shape[0]
    # A bias and the activation in the hidden layer; a bias, two residuals and two norms outside.
    elementwise = 2 * hidden + (3 + 2 * NORMALIZATION) * source.numel()
    return Work(attention.macs + 2 * hidden * width, attention.elementwise + elementwise)


def _recurrent(source: Tensor, weights: Sequence[Tensor], passes: int) -> Work:
    """Every token meets every weight once. A gate takes two biases, a sum and an activation."""
    tokens = prod(source.shape[:-1]) * passes
    matrices = [weight for weight in weights if weight.dim() == 2]
    gates = sum(matrix.shape[0] for matrix in matrices)
    return Work(tokens * sum(matrix.numel() for matrix in matrices), 2 * tokens * gates)


def _batch_norm(args: Args, out: Any) -> Work:
    return Work(0, args[0].numel() * (NORMALIZATION if args[5] else FIXED_NORMALIZATION))


def _pool(args: Args, out: Any, *, dimensions: int) -> Work:
    window = args[1] if len(args[1]) == dimensions else list(args[1]) * dimensions
    return Work(0, _first(out).numel() * prod(window))


def _each_tensor(args: Args, out: Any) -> Work:
    return Work(0, sum(tensor.numel() for tensor in args[0]))


_FUSED_ATTENTION = [
    f"_scaled_dot_product_{kernel}"
    for kernel in (
        "flash_attention",
        "flash_attention_for_cpu",
        "efficient_attention",
        "cudnn_attention",
        "fused_attention_overrideable",
    )
]

_GROUPS: list[tuple[str, Formula]] = [
    (_FREE, _free),
    ("mm bmm mv dot vdot _int_mm", partial(_product, biased=False)),
    ("addmm baddbmm addbmm addmv _addmm_activation", partial(_product, biased=True)),
    ("_grouped_mm", _grouped_product),
    ("convolution _convolution convolution_overrideable", _convolution),
    ("convolution_backward", _convolution_backward),
    (" ".join(_FUSED_ATTENTION), _attention),
    (" ".join(f"{name}_backward" for name in _FUSED_ATTENTION), _attention_backward),
    ("_native_multi_head_attention", _multi_head_attention),
    ("_transformer_encoder_layer_fwd", _encoder_layer),
    ("mkldnn_rnn_layer", lambda args, out: _recurrent(args[0], args[1:3], 1)),
    ("mkldnn_rnn_layer_backward", lambda args, out: _recurrent(args[0], args[1:3], 2)),
    ("_cudnn_rnn miopen_rnn", lambda args, out: _recurrent(args[0], args[1], 1)),
    ("_cudnn_rnn_backward miopen_rnn_backward", lambda args, out: _recurrent(args[0], args[1], 2)),
    ("_thnn_fused_lstm_cell _thnn_fused_gru_cell", _per_input(4)),
    ("_thnn_fused_lstm_cell_backward_impl _thnn_fused_gru_cell_backward", _per_output(4)),
    ("native_batch_norm _native_batch_norm_legit cudnn_batch_norm miopen_batch_norm", _batch_norm),
    ("_native_batch_norm_legit_no_training", _per_input(FIXED_NORMALIZATION)),
    ("native_layer_norm native_group_norm _fused_rms_norm", _per_input(NORMALIZATION)),
    ("_weight_norm_interface _weight_norm_interface_backward", _per_input(3)),
    (
        """native_batch_norm_backward cudnn_batch_norm_backward miopen_batch_norm_backward
        native_layer_norm_backward native_group_norm_backward _fused_rms_norm_backward""",
        _per_input(NORMALIZATION_BACKWARD),
    ),
    (
        """_softmax _safe_softmax _log_softmax _masked_softmax _softmax_backward_data
        _log_softmax_backward_data""",
        _per_input(SOFTMAX),
    ),
    ("max_pool2d_with_indices avg_pool2d", partial(_pool, dimensions=2)),
    ("max_pool3d_with_indices avg_pool3d", partial(_pool, dimensions=3)),
    (
        """sum nansum mean prod max min amax amin argmax argmin all any equal cumsum cumprod trace
        _adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_max_pool2d adaptive_max_pool3d
        max_pool2d_with_indices_backward max_pool3d_with_indices_backward
        adaptive_max_pool2d_backward adaptive_max_pool3d_backward embedding_dense_backward
        upsample_nearest1d_backward upsample_nearest2d_backward upsample_nearest3d_backward
        reflection_pad1d_backward reflection_pad2d_backward replication_pad2d_backward
        unfold_backward col2im""",
        _per_input(1),
    ),
    ("linalg_vector_norm norm aminmax", _per_input(2)),
    (
        "var std var_mean std_mean logsumexp mse_loss smooth_l1_loss huber_loss",
        _per_input(3),
    ),
    ("binary_cross_entropy binary_cross_entropy_with_logits", _per_input(6)),
    ("nll_loss_forward nll_loss2d_forward", lambda args, out: Work(0, args[1].numel())),
    ("nll_loss_backward nll_loss2d_backward", lambda args, out: Work(0, args[2].numel())),
    ("index_add scatter_add scatter_reduce", _per_input(1, position=3)),
    (
        """hardswish hardswish_backward hardsigmoid hardsigmoid_backward hardtanh hardtanh_backward
        leaky_relu leaky_relu_backward elu elu_backward softplus softplus_backward mish
        mish_backward silu silu_backward _prelu_kernel _prelu_kernel_backward log_sigmoid_forward
        log_sigmoid_backward masked_fill floor_divide native_dropout_backward avg_pool2d_backward
        avg_pool3d_backward _adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward""",
        _per_output(1),
    ),
    ("native_dropout glu glu_backward addcmul addcdiv", _per_output(2)),
    (
        """lerp mse_loss_backward smooth_l1_loss_backward huber_loss_backward
        binary_cross_entropy_backward""",
        _per_output(3),
    ),
    ("upsample_bilinear2d", _per_output(8)),
    ("upsample_bilinear2d_backward", _per_input(8)),
    ("upsample_bicubic2d", _per_output(32)),
    ("upsample_bicubic2d_backward", _per_input(32)),
    ("_foreach_add _foreach_sub _foreach_mul _foreach_div _foreach_lerp", _each_tensor),
]
_FORMULAS = {name: formula for names, formula in _GROUPS for name in names.split()}
