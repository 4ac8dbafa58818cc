"""Remedies for the loader."""

import ast
import re
from collections.abc import Iterator, Mapping

from tracekit.remedies.arguments import flag_default
from tracekit.remedies.edits import Edit
from tracekit.remedies.source import called_name
from tracekit.remedies.survey import Loader
from tracekit.remedies.unit import Proposal, Script, remedy, require
from tracekit.wording import counted

_PARAMETERS = (
    *("dataset", "batch_size", "shuffle", "sampler", "batch_sampler"),
    *("num_workers", "collate_fn", "pin_memory"),
)
_WORKER_COUNTS = (2, 4, 8, 16)
_USUAL_WORKERS = 4


def with_workers_as_code(cores: int | None = None) -> str:
    """Torch warns of more workers than there are cores."""
    count = min(cores or _USUAL_WORKERS, _USUAL_WORKERS)
    return f"DataLoader(num_workers={count}, persistent_workers=True)"


@remedy(
    "loader-workers",
    with_workers_as_code(),
    change="no-data-loading",
    redraws=True,
)
def workers(script: Script) -> Iterator[Proposal]:
    """There may be more workers than cores, since they often wait for a disk or a network."""
    loaders = script.survey.loaders
    require(loaders, "the loop has no DataLoader")
    least = max(min(script.survey.cores, _USUAL_WORKERS), *(one.workers + 1 for one in loaders))
    counts = [count for count in _WORKER_COUNTS if count >= least]
    require(counts, "the loader has many workers already")
    for count in counts:
        yield Proposal(_with_workers(script, count), count != counts[0], f"{count} workers")
    # Torch's threads wait for each other, so a worker on one's core can cost more than it gives.
    spare = max(script.survey.cores - counts[0], 1)
    if script.survey.device == "cpu" and script.survey.threads > spare:
        room = script.before_loop(f"torch.set_num_threads({spare})")
        label = f"{counts[0]} workers and {counted(spare, 'thread')}"
        yield Proposal([*_with_workers(script, counts[0]), *room], label=label)


def _with_workers(script: Script, count: int) -> list[Edit]:
    edits = []
    for loader in script.survey.loaders:
        values = {"num_workers": str(count)}
        if not _dataset_changes(script, loader) and (lasting := _has_workers(script, loader)):
            values["persistent_workers"] = lasting
        edits += _pass(script, loader, values)
    return edits


def _has_workers(script: Script, loader: Loader) -> str | None:
    """As code for `persistent_workers`, which torch refuses if a caller or a flag asks for none."""
    if not loader.site:
        return "True"
    counts = script.way_of(loader, "num_workers", _PARAMETERS)
    lasting = script.way_of(loader, "persistent_workers", _PARAMETERS)
    if len(lasting) > len(counts):
        return "True"
    count = counts[len(lasting) - 1]
    if count is not counts[-1] or flag_default(count, script.sources, script.survey.arguments):
        return f"{count.source.segment(count.value)} > 0" if count.value else None
    function = count.source.function_at(count.call.lineno)
    from_callers = function and function.args.kwarg and not all(w.arg for w in count.call.keywords)
    return None if from_callers and count.value is None else "True"


@remedy("pinned-memory", "DataLoader(pin_memory=True)", change="pinned-copies")
def pinned_memory(script: Script) -> Iterator[Proposal]:
    require(script.survey.on_cuda, "needs CUDA")
    require(script.survey.loaders, "the loop has no DataLoader")
    pageable = [loader for loader in script.survey.loaders if not loader.pinned]
    edits = [edit for loader in pageable for edit in _pass(script, loader, {"pin_memory": "True"})]
    edits += _copies_without_blocking(script)
    require(edits, "batches are pinned already")
    yield Proposal(edits)


def with_batch_size(script: Script, size: int) -> list[Edit]:
    """No remedy, since it changes the training. `--fit` uses it."""
    loader = script.survey.loaders[0]
    if not loader.site and (trainer := script.survey.trainer_of("transformers")):
        use = "train" if script.survey.trains else "eval"
        return script.pass_to(trainer, {f"per_device_{use}_batch_size": str(size)})
    return script.pass_to(loader, {"batch_size": str(size)}, _PARAMETERS)


def _pass(script: Script, loader: Loader, values: Mapping[str, str]) -> list[Edit]:
    if not loader.site and (trainer := script.survey.trainer_of("transformers")):
        return script.pass_to(trainer, {f"dataloader_{name}": v for name, v in values.items()})
    return script.pass_to(loader, values, _PARAMETERS)


def _dataset_changes(script: Script, loader: Loader) -> bool:
    """Whether the script may alter the dataset between epochs, which lasting workers would miss."""
    names = {"dataset"}
    if loader.site:
        call = script.sources[loader.site.file].call_at(loader.site, loader.name)
        given = [*call.args[:1], *(word.value for word in call.keywords if word.arg == "dataset")]
        names |= {ast.unparse(node).rpartition(".")[2] for node in given}
    for source in script.sources.values():
        for node in ast.walk(source.tree):
            match node:
                case ast.Call(func=ast.Attribute(value=owner)):
                    pass
                case ast.Attribute(value=owner, ctx=ast.Store()):
                    pass
                case _:
                    continue
            if names & set(ast.unparse(owner).split(".")) and _recurs(script, source.file, node):
                return True
    return False


def _recurs(script: Script, file: str, node: ast.expr) -> bool:
    """Whether it is in a loop, or in a function for each epoch."""
    source = script.sources[file]
    names = [getattr(statement, "name", "") for statement in source.statements_at(node.lineno)]
    return bool(source.loops_at(node.lineno)) or any("epoch" in name for name in names)


def _copies_without_blocking(script: Script) -> list[Edit]:
    """For the copies to the GPU that come before the model's call in its loop."""
    for site in reversed([site for model in script.survey.models[:1] for site in model.calls]):
        source = script.sources[site.file]
        for loop in source.loops_at(site.line)[-1:]:
            copies = (c for c in source.calls(loop) if c.lineno <= site.line and _is_to_gpu(c))
            return [e for c in copies for e in source.set_arguments(c, {"non_blocking": "True"})]
    return []


def _is_to_gpu(call: ast.Call) -> bool:
    if call.keywords:
        return False
    if called_name(call) == "to" and len(call.args) == 1:
        return bool(re.search(r"(?i)^(?!.*cpu).*(dev|cuda|gpu)", ast.unparse(call.args[0])))
    return called_name(call) == "cuda" and not call.args
