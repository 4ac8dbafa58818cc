"""What can be told about a script from its text, without running it."""

import ast
import sysconfig
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from tracekit.errors import FileError


class Program(NamedTuple):
    """A script's file, with its dotted name if it is to run as under `python -m`."""

    path: Path
    module: str | None = None

    @property
    def name(self) -> str:
        return self.module or self.path.stem


def find_module(name: str, directory: Path) -> Program:
    """What `python -m name` would run in `directory`. None of its packages is imported."""
    top, *inner = name.split(".")
    spec: ModuleSpec | None = None
    if top.isidentifier():
        spec = PathFinder.find_spec(top, [str(directory)])
        if (spec is None or not spec.has_location) and top != "__main__":
            installed = find_spec(top)  # A mere folder gives way to a package of its name.
            spec = installed if installed and (installed.has_location or not spec) else spec
    for part in inner:
        spec = _within(spec, part)
    if spec and spec.submodule_search_locations is not None:
        spec = _within(spec, "__main__")
        if spec is None:
            raise FileError(name, "is a package with no __main__.py. Name one of its modules.")
    if spec is None or not (spec.origin or "").endswith(".py"):
        remedy = "Give its dotted name, from a folder where `python -m` finds it."
        raise FileError(name, f"is no Python module that can be run. {remedy}")
    return Program(Path(spec.origin or ""), name)


def _within(package: ModuleSpec | None, name: str) -> ModuleSpec | None:
    folders = list(package.submodule_search_locations or ()) if package else []
    return PathFinder.find_spec(name, folders)


def parse(script: Path) -> ast.Module:
    try:
        return ast.parse(script.read_bytes(), str(script))
    except OSError as error:
        raise FileError(script, f"cannot be read ({error.strerror}). Check the path.") from error
    except (SyntaxError, ValueError) as error:
        raise FileError(script, f"is not valid Python: {error}. Mend that line.") from error


def declares_scenarios(script: Path) -> bool:
    """Whether the script refers to `tracekit.scenario`, under any name."""
    nodes = list(ast.walk(parse(script)))
    packages = {
        alias.asname or "tracekit"
        for node in nodes
        if isinstance(node, ast.Import)
        for alias in node.names
        if alias.name.partition(".")[0] == "tracekit"
    }
    uses_bare_name = any(isinstance(node, ast.Name) and node.id == "scenario" for node in nodes)
    for node in nodes:
        match node:
            case ast.ImportFrom(module="tracekit" | "tracekit.scenario", names=names):
                imported = {alias.name for alias in names}
                if "scenario" in imported or ("*" in imported and uses_bare_name):
                    return True
            case ast.Attribute(value=ast.Name(id=package), attr="scenario") if package in packages:
                return True
    return False


def preloadable_imports(script: Path) -> list[str] | None:
    """The script's opening imports of installed packages, which workers can share.

    None where it may set variables that torch reads as it loads, so that nothing can be shared.
    """
    statements: list[str] = []
    sharing = True
    for node in parse(script).body:
        packages = imported_packages(node)
        if "torch" in packages and not sharing:
            break
        if packages and sharing and all(is_installed(name, script.parent) for name in packages):
            statements.append(ast.unparse(node))
        elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
            sharing = False
            is_definition = isinstance(node, ast.FunctionDef | ast.ClassDef)
            if not is_definition and "environ" in ast.unparse(node):
                return None
    return statements


def imported_packages(node: ast.stmt) -> list[str]:
    match node:
        case ast.Import(names=names):
            return [alias.name.partition(".")[0] for alias in names]
        case ast.ImportFrom(module=str(module), level=0):
            return [module.partition(".")[0]]
    return []


def is_installed(package: str, beside: Path) -> bool:
    """The user's own modules are not: they may start threads or CUDA, which do not fork."""
    if holds_module(beside, package) or holds_module(Path(), package):
        return package == "tracekit"
    spec = find_spec(package)
    if spec is None:
        return False
    if package == "tracekit" or not spec.has_location:
        return True
    origin = Path(spec.origin or "")
    among_packages = not {"site-packages", "dist-packages"}.isdisjoint(origin.parts)
    return among_packages or origin.is_relative_to(sysconfig.get_path("stdlib"))


def holds_module(folder: Path, name: str) -> bool:
    return (folder / f"{name}.py").exists() or (folder / name / "__init__.py").exists()
