"""One of the user's files, and the edits that remedies make of it."""

import ast
import io
import tokenize
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

from tracekit.remedies.edits import Edit, Insert, Position, Replace, Wrap
from tracekit.remedies.survey import Site

_LOOPS = (ast.For, ast.AsyncFor, ast.While)
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


class NotApplicable(Exception):
    """Why a remedy has nothing to offer this script."""


def last_line(node: ast.stmt | ast.expr) -> int:
    return node.end_lineno or node.lineno


def called_name(call: ast.Call) -> str:
    return ast.unparse(call.func).rpartition(".")[2]


class Source:
    def __init__(self, file: str, text: str) -> None:
        self.file = file
        self.text = text
        self._lines = text.split("\n")

    @cached_property
    def tree(self) -> ast.Module:
        return ast.parse(self.text, self.file)

    def calls(self, within: ast.AST | None = None) -> Iterator[ast.Call]:
        return (node for node in ast.walk(within or self.tree) if isinstance(node, ast.Call))

    def call_at(self, site: Site, name: str | None = None) -> ast.Call:
        calls = [call for call in self.calls() if call.lineno <= site.line <= last_line(call)]
        if site.end:
            calls = [call for call in calls if (call.end_lineno, call.end_col_offset) == site.end]
        elif len(calls) > 1:
            calls = [call for call in calls if called_name(call) == name]
        if not calls:
            raise NotApplicable(f"the call on line {site.line} cannot be told from the others")
        return calls[0]

    def statements_at(self, line: int) -> list[ast.stmt]:
        """Those that hold a line and begin a line of their own, outermost first."""
        return [
            node
            for node in ast.walk(self.tree)
            if isinstance(node, ast.stmt)
            and node.lineno <= line <= last_line(node)
            and not self._lines[node.lineno - 1][: node.col_offset].strip()
            and not self._lines[node.lineno - 1].lstrip().startswith(("elif ", "elif("))
        ]

    def loops_at(self, line: int) -> list[ast.stmt]:
        """The loops around a line in its own function, outermost first."""
        loops: list[ast.stmt] = []
        for statement in self.statements_at(line):
            if isinstance(statement, _SCOPES):
                loops.clear()
            elif isinstance(statement, _LOOPS):
                loops.append(statement)
        return loops

    def function_at(self, line: int) -> ast.FunctionDef | None:
        around = [one for one in self.statements_at(line) if isinstance(one, ast.FunctionDef)]
        return around[-1] if around else None

    def segment(self, node: ast.expr) -> str:
        """An expression's text on one line, fit to be called or to be an operand."""
        text = ast.get_source_segment(self.text, node) or ""
        text = ast.unparse(node) if "\n" in text else text
        is_plain = isinstance(node, ast.Name | ast.Attribute | ast.Call | ast.Subscript | ast.Dict)
        return text if is_plain else f"({text})"

    def replace(self, node: ast.expr, text: str, within: ast.expr | None = None) -> Replace:
        start, shown = self._position(node.lineno, node.col_offset), within or node
        return Replace(self.file, start, self._end(node), text, (shown.lineno, last_line(shown)))

    def append(self, node: ast.expr, text: str, within: ast.expr | None = None) -> Replace:
        return self.replace(node, text, within)._replace(start=self._end(node))

    def set_arguments(
        self,
        call: ast.Call,
        values: Mapping[str, str],
        positional: Sequence[str] = (),
    ) -> list[Edit]:
        """`positional` names the parameters. What comes through `**` is overridden there, unless
        a function's callers give it: then the value is a default."""
        given = dict(zip(positional, call.args, strict=False))
        given |= {keyword.arg: keyword.value for keyword in call.keywords if keyword.arg}
        unpacked = [keyword.value for keyword in call.keywords if not keyword.arg]
        function = self.function_at(call.lineno)
        from_callers = function and function.args.kwarg and function.args.kwarg.arg
        edits: list[Edit] = []
        for name, value in values.items():
            if name in given:
                edits.append(self.replace(given[name], value, call))
            elif unpacked and ast.unparse(unpacked[-1]) == from_callers:
                default = f' | {{"{name}": {from_callers}.get("{name}", {value})}}'
                edits.append(self.append(unpacked[-1], default, call))
            elif unpacked:
                edits.append(self.replace(unpacked[-1], self.segment(unpacked[-1]), call))
                edits.append(self.append(unpacked[-1], f' | {{"{name}": {value}}}', call))
            else:
                at, shown = self._after_arguments(call), (call.lineno, last_line(call))
                edits.append(Replace(self.file, at, at, f"{name}={value}", shown, argument=True))
        return edits

    def before_loop(self, line: int, statements: Sequence[str], needs: str = "") -> Insert:
        """Above the outermost loop around a line in which the expression `needs` stays the same."""
        steady = [loop for loop in self.loops_at(line) if not _assigns(loop, needs)]
        target = (steady or self.statements_at(line)[-1:])[0].lineno
        return Insert(self.file, target, (*self._imports(statements, target), *statements))

    def wrap(self, first: int, last: int, header: str) -> list[Edit]:
        """`header` goes around the statements from that on line `first` to that on line `last`."""
        first = self.statements_at(first)[-1].lineno
        last = max(last, last_line(self.statements_at(first)[-1]))
        verbatim = frozenset(
            line
            for node in ast.walk(self.tree)
            if isinstance(node, ast.Constant | ast.JoinedStr)
            for line in range(node.lineno + 1, last_line(node) + 1)
        )
        imports = self._imports([header], first)
        wrap = Wrap(self.file, first, last, header, verbatim)
        return [self.before_loop(first, imports), wrap] if imports else [wrap]

    def _imports(self, statements: Sequence[str], line: int) -> list[str]:
        """Those that the statements need at a line."""
        scopes = [self.tree, *self.statements_at(line)]
        bound = {
            alias.asname or alias.name.partition(".")[0]
            for scope in scopes
            for node in getattr(scope, "body", ())
            if isinstance(node, ast.Import) and node.lineno < line
            for alias in node.names
        }
        return [
            f"import {module}"
            for module in ("ctypes", "dataclasses", "sys", "torch")
            if module not in bound and any(f"{module}." in text for text in statements)
        ]

    def _position(self, line: int, byte: int) -> Position:
        return line, len(self._lines[line - 1].encode()[:byte].decode())

    def _end(self, node: ast.expr) -> Position:
        return self._position(last_line(node), node.end_col_offset or 0)

    def _after_arguments(self, call: ast.Call) -> Position:
        """The end of what comes last in the brackets, but for a comma or a comment."""
        end, passed_over = self._end(call), (tokenize.COMMENT, tokenize.NL)
        return max(
            token.end
            for token in tokenize.generate_tokens(io.StringIO(self.text).readline)
            if token.end < end and token.type not in passed_over and token.string != ","
        )


def _assigns(loop: ast.stmt, expression: str) -> bool:
    return any(
        isinstance(node, ast.Name | ast.Attribute)
        and isinstance(node.ctx, ast.Store)
        and f"{expression}.".startswith(f"{ast.unparse(node)}.")
        for node in ast.walk(loop)
    )
