"""torch.compile, with and without CUDA graphs."""

import ast
from collections.abc import Iterator

from tracekit.remedies.edits import Edit
from tracekit.remedies.unit import Proposal, Script, remedy, require

_GRAPHS = '"reduce-overhead"'


@remedy("compile", "torch.compile", change="fused-element-wise", redraws=True, compiles=True)
def compile_model(script: Script) -> Iterator[Proposal]:
    require(not script.survey.is_compiled, "the model is compiled already")
    yield Proposal(_compiled(script, None))


@remedy(
    "cuda-graphs",
    f"torch.compile(mode={_GRAPHS})",
    change="cuda-graphs",
    redraws=True,
    compiles=True,
    replaces="compile",
)
def cuda_graphs(script: Script) -> Iterator[Proposal]:
    require(script.survey.on_cuda, "needs CUDA")
    keeps = "the loop keeps its model's outputs, which a graph's next replay would overwrite"
    require(not script.survey.keeps_outputs, keeps)
    if not script.survey.is_compiled:
        yield Proposal(_compiled(script, _GRAPHS))
        return
    models = [model.variable.expression for model in script.survey.models if model.variable]
    compilers = {f"{owner}.compile" for owner in ("torch", *models)}
    edits = [
        edit
        for source in script.sources.values()
        for call in source.calls()
        if ast.unparse(call.func) in compilers
        and not {"mode", "options", "backend", None} & {word.arg for word in call.keywords}
        for edit in source.set_arguments(call, {"mode": _GRAPHS})
    ]
    require(edits, "the script chooses its own way of compiling")
    yield Proposal(edits)


def _compiled(script: Script, mode: str | None) -> list[Edit]:
    """In place, so that the names in the model's checkpoints stay as they are."""
    survey = script.survey
    # The Trainer's own switch also turns TF32 on.
    may_lose_precision = survey.has_tf32 and not (survey.uses_tf32 or survey.is_half_precision)
    if (trainer := survey.trainer_of("transformers")) and not may_lose_precision:
        chosen = {"torch_compile_mode": mode} if mode else {}
        return script.pass_to(trainer, {"torch_compile": "True", **chosen})
    arguments = f"mode={mode}" if mode else ""
    return script.on_models(lambda model: f"{{0}}.compile({arguments})")
