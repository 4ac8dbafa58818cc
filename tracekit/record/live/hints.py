"""What the text of a script says of what it may do. Nothing stored rests on this alone."""

import ast
import re
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from torch.optim import Optimizer

from tracekit.record.objects import live_instances
from tracekit.record.source import imported_packages, parse

_WITHOUT_MODELS = {"torch", "numpy", "scipy", "pandas", "matplotlib", "tqdm", "triton", "tracekit"}
_OF_STEPS = re.compile(
    r"\bnn\b(?!\.functional)|\.(backward|autograd|optim|jit|compile|hub|export|func|\*)(?!\w)"
    r"|\b(torch|pickle)\.load|\b(exec|runpy|importlib|__import__)\b"
)
_OF_OPTIMIZERS = re.compile(rb"optim|Trainer\b|\.fit\(|deepspeed")
_OF_BACKWARD = re.compile(rb"\.backward\b|autograd\.grad")


def can_have_steps(script: Path) -> bool:
    """False for a script of bare tensor operations, which is then traced as one region."""
    for node in ast.walk(parse(script)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            packages = imported_packages(node)
            if not packages or set(packages) - _WITHOUT_MODELS - sys.stdlib_module_names:
                return True
    return any(_OF_STEPS.search(name) for name in _dotted_names(parse(script)))


def _dotted_names(node: ast.AST) -> Iterator[str]:
    match node:
        case ast.Import(names=names):
            yield from (alias.name for alias in names)
        case ast.ImportFrom(module=module, names=names):
            yield from (f"{module}.{alias.name}" for alias in names)
        case ast.Attribute() | ast.Name():
            yield ast.unparse(node)
        case _:
            for child in ast.iter_child_nodes(node):
                yield from _dotted_names(child)


def may_go_on_to_train(has_backward: bool) -> bool:
    """Whether there is an optimizer, or the user's own code speaks of training."""
    if live_instances(Optimizer):
        return True
    installed = (sysconfig.get_path("stdlib"), str(Path(__file__).parents[2]))
    for module in list(sys.modules.values()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and "-packages" not in file and not file.startswith(installed):
            with suppress(OSError):
                text = Path(file).read_bytes() if file.endswith(".py") else b""
                if _OF_OPTIMIZERS.search(text) or (not has_backward and _OF_BACKWARD.search(text)):
                    return True
    return False
