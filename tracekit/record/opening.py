"""The opening of a script: its first statements, which one process can run for all its runs."""

import ast
import sys
from collections.abc import Iterator, Sequence
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from tracekit.errors import FileError
from tracekit.record.source import Program, is_installed, parse

# They are loaded outside isolation, so the list holds only libraries whose import writes to none
# of the user's files, and after which a process can fork, as a loader's workers do.
_LIBRARIES = frozenset(
    {"torch", "torchvision", "torchaudio", "torchmetrics", "torch_geometric", "timm", "einops"}
    | {"transformers", "tokenizers", "datasets", "diffusers", "accelerate", "peft", "safetensors"}
    | {"huggingface_hub", "lightning", "pytorch_lightning", "tiktoken"}
    | {"numpy", "scipy", "pandas", "sklearn", "matplotlib", "PIL", "tqdm", "yaml"}
)
_NUMPY, _TORCH = "import numpy", "import torch"


class _Statement(NamedTuple):
    """Imports one name, or else sets an environment variable."""

    code: str
    is_import: bool = True


class Opening(NamedTuple):
    """`folder` is where the script's own modules are."""

    statements: list[_Statement]
    folder: Path


def shared_statements(before: Opening, after: Opening) -> list[str]:
    """What both scripts do before anything else, as statements that need only `os`.

    Up to torch they must agree in order, since a library may set what torch reads as it loads.
    """
    one, other = before.statements, after.statements
    pairs = zip(one, other, strict=False)
    shared = [statement.code for statement, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]
    if _TORCH in shared:
        ours, theirs = (_next_imports(opening[len(shared) :]) for opening in (one, other))
        shared += [code for code in ours if code in theirs]
    return shared


def _next_imports(statements: Sequence[_Statement]) -> list[str]:
    return [statement.code for statement in takewhile(lambda s: s.is_import, statements)]


def opening_of(program: Program, directory: Path) -> Opening:
    """`directory` is the script's working directory."""
    folder = directory if program.module else program.path.resolve().parent
    walk = _Walk(folder)
    found = walk.module(program.module) if program.module else walk.file(program.path)
    statements: list[_Statement] = []
    for statement in found:
        if statement is None:
            break
        if not statement.is_import or statement not in statements:
            statements.append(statement)
    if all(statement.is_import for statement in statements):  # Torch imports it in any case.
        statements = [statement for statement in statements if statement.code != _NUMPY]
    return Opening(statements, folder)


class _Walk:
    """Follows a script into the user's modules in `folder`. None stands for any other statement."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._entered: set[Path] = set()

    def file(self, path: Path) -> Iterator[_Statement | None]:
        if path in self._entered:
            return
        self._entered.add(path)
        try:
            body = parse(path).body
        except FileError:  # The run says so, in Python's own words.
            yield None
            return
        for node in body:
            match node:
                case ast.Expr(value=ast.Constant()):
                    pass
                case ast.Import(names=names):
                    for alias in names:
                        yield from self.module(alias.name)
                case ast.ImportFrom(module=str(module), names=names, level=0):
                    yield from self.module(module, [alias.name for alias in names])
                case _ if _sets_a_variable(node):
                    yield _Statement(ast.unparse(node), is_import=False)
                case _:
                    yield None

    def module(self, name: str, members: Sequence[str] = ()) -> Iterator[_Statement | None]:
        parts = name.split(".")
        if not is_installed(parts[0], self._folder):
            for depth in range(1, len(parts) + 1):
                path = self._folder.joinpath(*parts[:depth])
                package = path / "__init__.py"
                yield from self.file(package if package.exists() else path.with_suffix(".py"))
            if members and package.exists():  # They may be modules of their own.
                yield None
        elif parts[0] in _LIBRARIES:
            yield _Statement(f"import {parts[0]}")
            yield _Statement(f"import {name}")
            yield from (_Statement(f"from {name} import {member}") for member in members)
        elif parts[0] not in sys.stdlib_module_names:
            yield None


def _sets_a_variable(node: ast.stmt) -> bool:
    """Whether it is `os.environ["NAME"] = "value"`, or the same with `setdefault`."""
    match node:
        case (
            ast.Assign(
                targets=[ast.Subscript(value=mapping, slice=ast.Constant())], value=ast.Constant()
            )
            | ast.Expr(
                value=ast.Call(
                    func=ast.Attribute(value=mapping, attr="setdefault"),
                    args=[ast.Constant(), ast.Constant()],
                    keywords=[],
                )
            )
        ):
            return ast.unparse(mapping) == "os.environ"
    return False
