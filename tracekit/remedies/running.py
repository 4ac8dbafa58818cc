"""Remedies for how the model runs, which leave its arithmetic as it is."""

import ast
from collections.abc import Iterator

from tracekit.remedies.edits import Edit
from tracekit.remedies.later_use import Region, call_of, updates_results
from tracekit.remedies.source import Source, called_name, last_line
from tracekit.remedies.unit import Proposal, Script, remedy, require
from tracekit.wording import counted

_CHECKPOINT_OPTIONS = {
    *("use_reentrant", "preserve_rng_state", "context_fn", "determinism_check", "debug"),
    "early_stop",
}
_CHANNELS_LAST = ".to(memory_format=torch.channels_last)"
# These refuse weights that are not contiguous.
_FLATTENING = {"parameters_to_vector", "save_file", "save_model"}
_DIFFERENTIATING = {"backward", "grad", "fit", "train"}
_CUDNN_BENCHMARK = "torch.backends.cudnn.benchmark = True"
# 32 MiB is the most that glibc takes. Larger blocks are still given back at once.
_KEEP_FREED_MEMORY = (
    'if sys.platform == "linux":  # Let malloc reuse freed memory.',
    "    ctypes.CDLL(None).mallopt(-1, 1 << 30)  # M_TRIM_THRESHOLD",
    "    ctypes.CDLL(None).mallopt(-3, 32 << 20)  # M_MMAP_THRESHOLD",
)


@remedy("keep-freed-memory", "Raise malloc's thresholds with mallopt")
def keep_freed_memory(script: Script) -> Iterator[Proposal]:
    """Torch caches no memory on a CPU. What glibc gives back, each step faults in page by page."""
    require(script.survey.device == "cpu", "is for models on the CPU")
    is_plain = script.survey.has_plain_malloc and not call_of(script.sources.values(), {"mallopt"})
    require(is_plain, "malloc is not glibc's, or is set up already")
    yield Proposal(script.before_loop(*_KEEP_FREED_MEMORY))


# Dropout fills its mask in the order of memory.
@remedy("channels-last", _CHANNELS_LAST, change="channels-last", redraws=True)
def channels_last(script: Script) -> Iterator[Proposal]:
    """A convolution's output follows its weights' layout, so the inputs can stay as they are."""
    convolving = [model for model in script.survey.models if model.convolves]
    require(convolving, "the model has no 2-D convolutions")
    wanted = [model for model in convolving if not model.is_channels_last]
    require(wanted, "the model is channels-last already")
    flattens = call_of(script.sources.values(), _FLATTENING)
    require(not flattens, f"the script's call of {flattens} may need contiguous weights")
    yield Proposal(script.on_models(lambda m: "{0}" + _CHANNELS_LAST if m in wanted else None))


@remedy("cudnn-benchmark", _CUDNN_BENCHMARK)
def cudnn_benchmark(script: Script) -> Iterator[Proposal]:
    survey = script.survey
    require(survey.on_cuda, "needs CUDA")
    require(any(model.convolves for model in survey.models), "the model has no 2-D convolutions")
    require(not survey.uses_cudnn_benchmark, "it is on already")
    yield Proposal(script.before_loop(_CUDNN_BENCHMARK))


@remedy("threads", "torch.set_num_threads")
def threads(script: Script) -> Iterator[Proposal]:
    cores, now = script.survey.cores, script.survey.threads
    require(script.survey.device == "cpu", "is for models on the CPU")
    require(max(cores, now) > 1, "there is one core")

    def using(count: int, goes_further: bool) -> Proposal:
        edits = script.before_loop(f"torch.set_num_threads({count})")
        return Proposal(edits, goes_further, counted(count, "thread"))

    if now != cores:
        yield using(cores, goes_further=False)
    fewer = first = min(now, cores) // 2
    while fewer:
        yield using(fewer, goes_further=fewer != first)
        fewer //= 2


@remedy("inference-mode", "torch.inference_mode()")
def inference_mode(script: Script) -> Iterator[Proposal]:
    survey = script.survey
    require(not survey.trains, "the loop trains")
    require(not survey.uses_inference_mode, "it is on already")
    stacks = [model.calls for model in survey.models if model.calls]
    require(stacks, "the script's own code calls no model")
    trains = call_of(script.sources.values(), _DIFFERENTIATING)
    require(not trains, f"the script calls {trains} elsewhere, which may need gradients")
    swaps: list[Edit] = []
    regions: list[Region] = []
    bare: list[tuple[Source, int]] = []
    for stack in stacks:
        found = [one for site in stack for one in _no_grads(script.sources[site.file], site.line)]
        swaps += [edit for edit, _ in found]
        regions += [region for _, region in found]
        if not found:
            source, line = script.sources[stack[-1].file], stack[-1].line
            statement = source.statements_at(line)[-1]
            bare.append((source, line))
            regions.append((source.file, statement.lineno, last_line(statement)))
    header = "with torch.inference_mode():"
    if updates_results(script.sources.values(), regions):  # Inference tensors would refuse that.
        require(bare, "the script may update the model's results in place")
        swaps, header = [], "with torch.no_grad():"
    wraps = [edit for source, line in bare for edit in source.wrap(line, line, header)]
    yield Proposal(list(dict.fromkeys([*swaps, *wraps])))


def _no_grads(source: Source, line: int) -> Iterator[tuple[Edit, Region]]:
    """For each around a line, the edit that makes it inference mode, and what it covers."""
    for statement in source.statements_at(line):
        contexts = [item.context_expr for item in getattr(statement, "items", ())]
        for node in (*contexts, *getattr(statement, "decorator_list", ())):
            if ast.unparse(node) in ("torch.no_grad()", "torch.no_grad"):
                region = source.file, statement.lineno, last_line(statement)
                yield source.replace(node, "torch.inference_mode()"), region


@remedy("no-checkpointing", "Call the blocks without checkpointing", change="no-checkpointing")
def no_checkpointing(script: Script) -> Iterator[Proposal]:
    survey = script.survey
    require(survey.trains, "the loop does not train")
    edits = [edit for source in script.sources.values() for edit in _direct_calls(source)]
    trainer = survey.trainer_of("transformers")
    if trainer and trainer.checkpoints:
        edits += script.pass_to(trainer, {"gradient_checkpointing": "False"})
    elif any(model.checkpoints for model in survey.models):
        off = "{0}.gradient_checkpointing_disable()"
        edits += script.on_models(lambda model: off if model.checkpoints else None)
    require(edits, "nothing is checkpointed")
    yield Proposal(edits)


def _direct_calls(source: Source) -> Iterator[Edit]:
    """`checkpoint(block, x)` becomes `block(x)`."""
    if "torch.utils" not in source.text:
        return
    for call in source.calls():
        if len(call.args) < 2 or isinstance(call.args[0], ast.Starred):
            continue
        function = source.segment(call.args[0])
        if called_name(call) == "checkpoint":
            keywords = [word for word in call.keywords if word.arg not in _CHECKPOINT_OPTIONS]
            arguments = ", ".join(ast.unparse(node) for node in (*call.args[1:], *keywords))
            yield source.replace(call, f"{function}({arguments})")
        elif called_name(call) == "checkpoint_sequential" and len(call.args) == 3:
            yield source.replace(call, f"{function}({ast.unparse(call.args[2])})")
