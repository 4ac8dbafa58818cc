"""Remedies that compute with fewer digits."""

import ast
from collections.abc import Iterator
from contextlib import suppress

from tracekit.remedies.edits import Edit
from tracekit.remedies.later_use import converts_results
from tracekit.remedies.source import NotApplicable, called_name, last_line
from tracekit.remedies.unit import Proposal, Script, remedy, require

_TF32 = 'torch.set_float32_matmul_precision("high")'


@remedy("tf32", _TF32, change="tensor-cores", lowers_precision=True)
def tf32(script: Script) -> Iterator[Proposal]:
    survey = script.survey
    require(survey.has_tf32, "needs a GPU with TF32")
    require(not (survey.uses_tf32 or survey.is_half_precision), "precision is lowered already")
    yield Proposal(script.before_loop(_TF32))


@remedy("autocast", "torch.autocast", change="tensor-cores", redraws=True, lowers_precision=True)
def autocast(script: Script) -> Iterator[Proposal]:
    survey = script.survey
    require(survey.has_bfloat16, "this device has no bfloat16 arithmetic")
    require(not survey.is_half_precision, "precision is lowered already")
    header = f'with torch.autocast("{survey.device}", dtype=torch.bfloat16):'
    if trainer := survey.trainer_of("transformers"):
        on_cpu = {"use_cpu": "True"} if survey.device == "cpu" else {}
        yield Proposal(script.pass_to(trainer, {"bf16": "True", **on_cpu}))
    elif trainer := survey.trainer_of("lightning"):
        yield Proposal(script.pass_to(trainer, {"precision": '"bf16-mixed"'}))
    else:
        require(any(model.calls for model in survey.models), "the script's own code calls no model")
        if _may_reach_numpy(script):
            why = "NumPy may get the outputs after the loop, and has no bfloat16: add .float()"
            require(all(model.returns_tensor for model in survey.models), why)
        elif survey.trains:
            yield Proposal(_up_to_backward(script, header))
            return
        yield Proposal(_around_calls(script, header))


def _may_reach_numpy(script: Script) -> bool:
    """After the loop, where no trial would show the error."""
    for site in reversed([site for model in script.survey.models[:1] for site in model.calls]):
        source = script.sources[site.file]
        for loop in source.loops_at(site.line)[-1:]:
            if any(called_name(call) == "float" for call in source.calls(loop)):
                return False
            region = source.file, loop.lineno, last_line(loop)
            return converts_results(script.sources.values(), [region])
    return False


def _up_to_backward(script: Script, header: str) -> list[Edit]:
    """Around the forward pass and the loss, in the function that goes on to call backward."""
    forward = next(model.calls for model in script.survey.models if model.calls)
    parting = (pair for pair in zip(forward, script.survey.backward, strict=False))
    call, backward = next(((a, b) for a, b in parting if a != b), (forward[-1], forward[-1]))
    source = script.sources[call.file]
    around_call = source.statements_at(call.line)
    around_backward = source.statements_at(backward.line) if backward.file == call.file else []
    for first, end in zip(around_call, around_backward, strict=False):
        if first is not end:
            block = next((b for b in _blocks(source.tree) if first in b and end in b), [])
            if before := [s for s in block if first.lineno <= s.lineno < end.lineno]:
                return source.wrap(first.lineno, last_line(before[-1]), header)
            break
    return source.wrap(call.line, call.line, header)


def _blocks(tree: ast.AST) -> Iterator[list[ast.stmt]]:
    for node in ast.walk(tree):
        for name in ("body", "orelse", "finalbody"):
            if isinstance(block := getattr(node, name, None), list):
                yield block


def _around_calls(script: Script, header: str) -> list[Edit]:
    """The output goes back to float32, since NumPy has no bfloat16."""
    edits: list[Edit] = []
    for model in script.survey.models:
        for site in model.calls[-1:]:
            source = script.sources[site.file]
            edits += source.wrap(site.line, site.line, header)
            if model.returns_tensor:
                with suppress(NotApplicable):
                    edits.append(source.append(source.call_at(site), ".float()"))
    return list(dict.fromkeys(edits))
