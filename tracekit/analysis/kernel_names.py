"""What a kernel's name tells: a short form, its class, and whether it uses Tensor Cores."""

import re
from enum import IntEnum
from functools import lru_cache


class KernelClass(IntEnum):
    COLLECTIVE = 0
    COPY = 1
    ATTENTION = 2
    CONVOLUTION = 3
    MATRIX_PRODUCT = 4
    REDUCTION = 5
    ELEMENT_WISE = 6
    OTHER = 7

    @property
    def label(self) -> str:
        return self.name.lower().replace("_", "-" if self is self.ELEMENT_WISE else " ")


_NCCL = re.compile("nccl|rccl|msccl")
# These are tried in order on the function's own name, as template arguments mislead.
_CLASSES = [
    (KernelClass.COLLECTIVE, "all_?reduce|all_?gather|reduce_?scatter|cross_device_reduce"),
    (KernelClass.ATTENTION, "flash_(fwd|bwd)|fmha|attention|attn|sdpa"),
    (
        KernelClass.CONVOLUTION,
        "conv(?!ert)|fprop|dgrad|wgrad|winograd|scudnn|[hs]\\d+cudnn|^igemm_",
    ),
    (
        KernelClass.MATRIX_PRODUCT,
        "gemm|gemv|matmul|nvjet|^cijk_|^bmm_|^triton_(tem|mm)|^dot_kernel",
    ),
    (KernelClass.REDUCTION, "reduc|norm|softmax|^bn_|pool|scan|moments|loss|^triton_(red|per)"),
    (
        KernelClass.ELEMENT_WISE,
        "elementwise|multi_tensor_apply|dropout|^triton_(poi|for)|catarray|transpose|n(chw|hwc)ton",
    ),
]
_TENSOR_CORES = re.compile(
    r"[hsi](?:884|1688|16816|16832|8816)|[hiwgux]mma|tensorop|tensor\d+x|nvjet|tf32|_MI\d+x|flash_(?:fwd|bwd)|FlashAttn|fmha"
    r"|xdl|^igemm_.*_gtcx|cutlass_cudnn.*TensorOp"
)
_NO_TENSOR_CORES = re.compile(r"ffma|simt|[sch]gemm|scudnn|gemv|gemmSN|gemmk1|[dw]grad\w*_engine")
_BRACKETS = re.compile(r"[<>()]")
_NOISE = re.compile(r"^void |^(std::)?enable_if<.*?>::type |\(anonymous namespace\)::")
_FUNCTOR = re.compile(
    r"native::(?:\w+::)*(?!gpu_kernel|[ABU]?[Uu]naryFunctor|BinaryFunctor|ReduceOp|TensorList|"
    r"\w*elementwise_kernel|func_wrapper)(\w+)"
)
_WRAPPED = re.compile(r"^(?:cutlass\w*::)?(?:Kernel\d?|device_kernel)<\s*(?:\w+::)*(\w+)")


@lru_cache(maxsize=4096)
def short_name(name: str) -> str:
    """The function without namespaces and arguments, but with the functor that tells torch's
    generic kernels apart."""
    if name.startswith(("Memcpy", "Memset")):
        return name
    name = _NOISE.sub("", name)
    if wrapped := _WRAPPED.match(name):
        return wrapped[1]
    bracket = _BRACKETS.search(name)
    head = name[: bracket.start()] if bracket else name
    scopes = head.strip().split("::")
    generic = scopes[-1] in ("kernel", "globalKernel")
    function = "::".join(scopes[-2:] if generic else scopes[-1:]) or name
    if re.search("elementwise_kernel|^reduce_kernel|multi_tensor_apply", function):
        functor = _FUNCTOR.search(name, len(head))
        function = re.sub("^(vectorized|unrolled)_|_kernel$", "", function)
        if functor:
            return f"{function}: {re.sub('_(kernel|cuda|impl)', '', functor[1])}"
    return function


@lru_cache(maxsize=4096)
def classify(name: str) -> KernelClass:
    if _NCCL.search(name[:200].lower()):
        return KernelClass.COLLECTIVE
    function = short_name(name).partition(": ")[0].lower()
    if function.startswith("triton_"):  # the rest lists the fused operators
        function = function[: len("triton_poi")]
    return next((kind for kind, words in _CLASSES if re.search(words, function)), KernelClass.OTHER)


@lru_cache(maxsize=4096)
def uses_tensor_cores(name: str) -> bool | None:
    """None if the name does not tell. AMD's matrix cores count too."""
    kind = classify(name)
    if kind in (KernelClass.COLLECTIVE, KernelClass.REDUCTION, KernelClass.ELEMENT_WISE):
        return False
    if _TENSOR_CORES.search(name) and "ffma" not in name:
        return True
    return False if _NO_TENSOR_CORES.search(name) else None
