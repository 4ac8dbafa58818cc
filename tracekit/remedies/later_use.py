"""What the rest of a script does, which no trial runs and an edit must not break.

It goes by names alone, in all of the script's files, and so errs on the side of caution.
"""

import ast
from collections.abc import Collection, Iterable, Iterator, Sequence

from tracekit.remedies.source import Source, called_name, last_line

Region = tuple[str, int, int]  # A file, and a first and a last line.
_KEEPING = {"append", "appendleft", "extend", "insert", "add", "put", "update", "setdefault"}


def call_of(sources: Iterable[Source], names: set[str]) -> str | None:
    """One of these functions that the script calls anywhere."""
    called = (called_name(call) for source in sources for call in source.calls())
    return next((name for name in called if name in names), None)


def updates_results(sources: Collection[Source], regions: Sequence[Region]) -> bool:
    """Whether code outside the regions may write into a tensor that was made in them."""
    held, outside = _results(sources, regions)
    containers = _containers([node for source in sources for node in ast.walk(source.tree)])
    writing = (node for node in outside if not _is_item_of(node, containers))
    return any(_names(target) & held for node in writing for target in _written(node))


def _containers(nodes: list[ast.AST]) -> set[str]:
    """The variables that are only ever given a new list or dict."""
    literals = ast.List | ast.ListComp | ast.Dict | ast.DictComp
    assignments = (node for node in nodes if isinstance(node, ast.Assign))
    fresh = {id(t) for one in assignments if isinstance(one.value, literals) for t in one.targets}
    bound = [n for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)]
    others = {name.id for name in bound if id(name) not in fresh}
    functions = (node for node in nodes if isinstance(node, ast.FunctionDef))
    others |= {a.arg for one in functions for a in ast.walk(one.args) if isinstance(a, ast.arg)}
    return {name.id for name in bound} - others


def _is_item_of(node: ast.AST, containers: set[str]) -> bool:
    return isinstance(node, ast.Subscript) and getattr(node.value, "id", None) in containers


def converts_results(sources: Iterable[Source], regions: Sequence[Region]) -> bool:
    """Whether code outside the regions may hand NumPy such a tensor, in the type that it has."""
    held, outside = _results(sources, regions)
    calls = [node for node in outside if isinstance(node, ast.Call)]
    converted = (_names(call.func) for call in calls if called_name(call) == "numpy")
    return any(names & held and "float" not in names for names in converted)


def _results(
    sources: Iterable[Source], regions: Sequence[Region]
) -> tuple[set[str], list[ast.AST]]:
    """The names that may hold what the regions make, and the code outside them."""
    inside: list[ast.AST] = []
    outside: list[ast.AST] = []
    for source in sources:
        spans = [(first, last) for file, first, last in regions if file == source.file]
        for node in ast.walk(source.tree):
            if isinstance(node, ast.stmt | ast.expr):
                is_in = any(first <= node.lineno <= last for first, last in spans)
                (inside if is_in else outside).append(node)
            elif isinstance(node, ast.comprehension):
                outside.append(node)
    functions = [node for node in (*inside, *outside) if isinstance(node, ast.FunctionDef)]
    held = {name for node in inside for _, names in _flows(node, []) for name in names}
    held |= {name for n in inside if isinstance(n, ast.AugAssign) for name in _holders(n.target)}
    held |= {
        function.name
        for function in functions
        for node in inside
        if isinstance(node, ast.Return | ast.Yield)
        and function.lineno <= node.lineno <= last_line(function)
    }
    flows = [flow for node in outside for flow in _flows(node, functions)]
    while more := {name for used, names in flows if used & held for name in names} - held:
        held |= more
    return held, outside


def _names(node: ast.AST) -> set[str]:
    """The variables and attributes in it."""
    found = (getattr(one, "id", None) or getattr(one, "attr", None) for one in ast.walk(node))
    return {name for name in found if name}


def _holders(target: ast.expr) -> set[str]:
    """`kept` for `self.kept[index]`."""
    match target:
        case ast.Name(id=name) | ast.Attribute(attr=name):
            return {name}
        case ast.Subscript(value=inner) | ast.Starred(value=inner):
            return _holders(inner)
        case ast.Tuple(elts=parts) | ast.List(elts=parts):
            return {name for part in parts for name in _holders(part)}
    return _names(target)


def _flows(node: ast.AST, functions: list[ast.FunctionDef]) -> Iterator[tuple[set[str], set[str]]]:
    """The names whose values a node reads, with those that may hold them afterwards."""
    match node:
        case ast.Assign(targets=targets, value=value):
            yield _names(value), {name for target in targets for name in _holders(target)}
        case (
            ast.AnnAssign(target=target, value=ast.expr() as value)
            | ast.AugAssign(target=target, value=ast.List() | ast.ListComp() as value)
            | ast.NamedExpr(target=target, value=value)
            | ast.For(target=target, iter=value)
            | ast.comprehension(target=target, iter=value)
        ):
            yield _names(value), _holders(target)
        case ast.FunctionDef(name=name):
            for one in ast.walk(node):
                if isinstance(one, ast.Return | ast.Yield):
                    yield _names(one), {name}
        case ast.Call(func=called, args=arguments, keywords=keywords):
            given = {name for one in (*arguments, *keywords) for name in _names(one)}
            name = called_name(node)
            if isinstance(called, ast.Attribute) and name in _KEEPING:
                yield given, _holders(called.value)
            for function in functions:
                if function.name == name:
                    takes = ast.walk(function.args)
                    yield given, {one.arg for one in takes if isinstance(one, ast.arg)}


def _written(node: ast.AST) -> list[ast.expr]:
    """What a node may update in place."""
    match node:
        case ast.AugAssign(target=target) | ast.Subscript(value=target, ctx=ast.Store()):
            return [target]
        case ast.Call(func=called, args=arguments, keywords=keywords):
            name = called_name(node)
            in_place = name.endswith("_") and not name.endswith("__")
            if in_place or any(word.arg == "inplace" for word in keywords):
                return [called, *arguments[:1]]
            return [word.value for word in keywords if word.arg == "out"]
    return []
