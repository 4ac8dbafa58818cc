"""What a kernel's name tells: a short form, its class, and whether it uses Tensor Cores."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import zip_longest

from tracekit.analysis.demangle import demangle
from tracekit.trace.kinds import Code


class KernelClass(Code):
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


# Libraries whose kernels all communicate, whatever each is called: the makers' own, and those
# that exchange tokens between experts (DeepEP, pplx-kernels, MORI, TensorRT-LLM, FlashInfer).
_COMMUNICATION = re.compile(
    r"nccl|rccl|msccl|oneccl|^hcom_|(nv|roc)shmem|deep_?ep|hybrid_ep|pplx|a2a_kernels|mori::"
    r"|moe_comm|(^|::)ep(dispatch|combine)|moea2a|moedistribute"
    r"|(^|::)(dispatch|combine)kernel$"
)
# DeepEP's layout kernel counts this rank's own tokens.
_LOCAL = re.compile("get_dispatch_layout")
# These are tried in order on the function's own name, as template arguments mislead.
_CLASSES = [
    (
        KernelClass.COLLECTIVE,
        "all_?reduce|all_?gather|reduce_?scatter|all_?(to|2)_?all|cross_device_reduce",
    ),
    (
        KernelClass.ATTENTION,
        "flash_(fwd|bwd)|fmha|attention|attn|sdpa|prefillwith.*kv|decodewith.*kv",
    ),
    (
        KernelClass.CONVOLUTION,
        "conv(?!ert)|fprop|dgrad|wgrad|winograd|scudnn|[hs]\\d+cudnn|^igemm_",
    ),
    (
        KernelClass.MATRIX_PRODUCT,
        "gemm|gemv|matmul|nvjet|^cijk_|^bmm_|^triton_(tem|mm)|^dot_kernel|^marlin|^fused_moe_kernel",
    ),
    (KernelClass.REDUCTION, "reduc|norm|softmax|^bn_|pool|scan|moments|loss|^triton_(red|per)"),
    (
        KernelClass.ELEMENT_WISE,
        "elementwise|multi_tensor_apply|dropout|^triton_(poi|for)|catarray|transpose|n(chw|hwc)ton",
    ),
]
_TENSOR_CORES = re.compile(
    r"[hsi](?:884|1688|16816|16832|8816)|[hiwgux]mma|tensorop|tensor\d+x|nvjet|tf32|_MI\d+x|flash_(?:fwd|bwd)|FlashAttn|fmha"
    r"|GMMA|UMMA|Gmma|xdl|^igemm_.*_gtcx|cutlass_cudnn.*TensorOp"
)
_NO_TENSOR_CORES = re.compile(r"ffma|simt|[sch]gemm|scudnn|gemv|gemmSN|gemmk1|[dw]grad\w*_engine")
_BRACKETS = re.compile(r"[<>()]")
_NOISE = re.compile(r"^void |^(std::)?enable_if<.*?>::type |\(anonymous namespace\)::")
_FUNCTOR = re.compile(
    r"native::(?:\w+::)*(?!gpu_kernel|[ABU]?[Uu]naryFunctor|BinaryFunctor|ReduceOp|TensorList|"
    r"\w*elementwise_kernel|func_wrapper)(\w+)"
)
# Entry points and architecture guards that only run the class given to them.
_WRAPPER = re.compile(
    r"^(?:\w+::)*(?:Kernel\d?|device_kernel|kentry|enable_sm\w+)<\s*(?:\d+, )*"
    r"(?:[\w:]*gfx\w+, )?(?=[\w:]{6})"
)
_GENERIC_FUNCTIONS = ("kernel", "globalKernel", "dispatch", "combine")
_WORD = re.compile(r"\w+")
_NUMBER_TYPE = re.compile(
    r"(?i)(__nv_|__)?(b?float\d*(_\w+)?|double|half\d?(_t)?|bool|char|short|long|u?int(\d+_t)?"
    r"|fp[48]\w*|complex)"
)
_MOST_TELLING_WORDS = 3


def _unwrapped(name: str) -> tuple[str, str]:
    """The function with its namespaces, and what follows it."""
    name = _NOISE.sub("", demangle(name))
    while wrapper := _WRAPPER.match(name):
        name = name[wrapper.end() :]
    bracket = _BRACKETS.search(name)
    cut = bracket.start() if bracket else len(name)
    return name[:cut].strip(), name[cut:]


@lru_cache(maxsize=4096)
def short_name(name: str) -> str:
    """The function without namespaces and arguments, but with the functor that tells torch's
    generic kernels apart."""
    if name.startswith(("Memcpy", "Memset")):
        return name
    head, arguments = _unwrapped(name)
    scopes = head.split("::")
    function = "::".join(scopes[-2:]) if scopes[-1] in _GENERIC_FUNCTIONS else scopes[-1]
    if re.search("elementwise_kernel|^reduce_kernel|multi_tensor_apply", function):
        function = re.sub("^(vectorized|unrolled)_|_kernel$", "", function)
        if functor := _FUNCTOR.search(arguments):
            return f"{function}: {re.sub('_(kernel|cuda|impl)', '', functor[1])}"
    return function or name


def short_names(names: Sequence[str]) -> list[str]:
    """Short names that differ wherever the names do.

    Those that would be alike get the words that tell them apart, and a number if a few do not.
    """
    alike: dict[str, list[str]] = defaultdict(list)
    for name in sorted(set(names)):
        alike[short_name(name)].append(name)
    labels: dict[str, str] = {}
    seen: Counter[str] = Counter()
    for short, group in alike.items():
        for name, words in _told_apart(group, []):
            label = f"{short} [{', '.join(words)}]" if words else short
            seen[label] += 1
            labels[name] = label if seen[label] == 1 else f"{label} #{seen[label]}"
    return [labels[name] for name in names]


def with_telling_ends(labels: Sequence[str], kept: int) -> list[str]:
    """Different labels that stay different when only `kept` characters are left of each end."""
    alike: dict[tuple[str, str], list[int]] = defaultdict(list)
    for index, label in enumerate(labels):
        alike[label[:kept], label[-kept:]].append(index)
    result = list(labels)
    for group in alike.values():
        seen: Counter[str] = Counter()
        words = _first_difference([labels[index].split("_") for index in group]) or ()
        for index, whole in zip(group, words, strict=False):
            word = whole[: kept - len("] #99")]
            seen[word] += 1
            result[index] += f" [{word}]" if seen[word] == 1 else f" [{word}] #{seen[word]}"
    return result


def _told_apart(group: list[str], said: list[str]) -> Iterator[tuple[str, list[str]]]:
    """Each name with its words: first a type of number, where they differ in that."""
    parts: dict[str, list[str]] = defaultdict(list)
    if len(group) > 1 and len(said) < _MOST_TELLING_WORDS:
        words = [_WORD.findall(demangle(name)) for name in group]
        types = [list(filter(_NUMBER_TYPE.fullmatch, each))[:1] for each in words]
        telling = _first_difference(types) or _first_difference(words)
        for name, word in zip(group, telling or (), strict=False):
            parts[word].append(name)
    if not parts:
        yield from ((name, list(filter(None, said))) for name in group)
    for word, part in parts.items():
        yield from _told_apart(part, [*said, re.sub(r"_?elementwise_kernel$", "", word)])


def _first_difference(lists: list[list[str]]) -> tuple[str, ...] | None:
    columns = zip_longest(*lists, fillvalue="")
    return next((column for column in columns if len(set(column)) > 1), None)


@lru_cache(maxsize=4096)
def classify(name: str) -> KernelClass:
    head = _unwrapped(name)[0].lower()
    if _COMMUNICATION.search(head) and not _LOCAL.search(head):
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
