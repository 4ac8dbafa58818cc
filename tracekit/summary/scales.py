"""What the factors that `predict` is given come to in one trace, and what to say of each."""

import re
from collections.abc import Sequence
from difflib import get_close_matches
from typing import Literal, NamedTuple

from msgspec import Struct

from tracekit.analysis.kernel_names import short_name
from tracekit.analysis.replay import charged
from tracekit.analysis.replay.charged import Charged
from tracekit.analysis.replay.graph import Change, Graph
from tracekit.analysis.replay.scaling import Matched, Scale, backward_left_out, matching
from tracekit.errors import UsageError
from tracekit.store.notes import Note
from tracekit.summary.trace import Analysed
from tracekit.trace.arrays import largest
from tracekit.wording import duration, module_name

_MOST_NAMES = 3
_KERNEL = re.compile(r"_Z|void |[^#]*[<(]")
_LIKE_A_MODULE = re.compile(r"[A-Z][A-Za-z0-9]*|\w+(\.(\w+|\*))+")
_WHOSE = {"both": "time", "host": "time on the host", "device": "time on the device"}


class Factor(NamedTuple):
    """For a line such as "train.py:25", or for a module's path or class."""

    name: str
    factor: float

    def __str__(self) -> str:
        return f"{self.name}={self.factor:g}"


class Applied(Struct, kw_only=True):
    """One change. For a factor, `events` counts its matches, and `names` has some of them.

    `unmatched` says why it has none, and what to try.
    """

    change: str
    kind: Literal["named", "scale", "line", "module"] = "named"
    description: str
    applies: bool
    events: int | None = None
    names: list[str] = []
    unmatched: str | None = None


def by_name(analysed: Analysed, graph: Graph, scale: Scale) -> tuple[Change, Applied, list[Note]]:
    found, given = matching(graph, scale), Factor(scale.pattern, scale.factor)
    shown = (short_name(name) if _KERNEL.match(name) else name for name in found.names)
    applied = Applied(
        change=str(given),
        kind="scale",
        description=f"{scale.factor:g} times the {_WHOSE[scale.side]}.",
        applies=found.events > 0 and (scale.factor == 1 or not found.change.is_empty),
        events=found.events,
        names=list(dict.fromkeys(shown))[:_MOST_NAMES],
    )
    if not found.events:
        applied.unmatched = "no kernel, copy, operator or annotation has such a name"
        if other := _meant_instead(analysed, given):
            applied.unmatched += f". {other}"
    return found.change, applied, _without_backward(analysed, graph, scale, found)


def _meant_instead(analysed: Analysed, given: Factor) -> str | None:
    plain = given._replace(name=given.name.replace("\\.", ".").strip("^$"))
    if charged.LINE.fullmatch(plain.name) and "::" not in plain.name:
        return f"For a line of your code, use --line {plain}"
    if _modules(analysed, plain.name) or (analysed.tree and _LIKE_A_MODULE.fullmatch(plain.name)):
        return f"For a module, use --module {plain}"
    return None


def _without_backward(analysed: Analysed, graph: Graph, scale: Scale, found: Matched) -> list[Note]:
    if scale.factor == 1 or not (left_out := backward_left_out(graph, scale, found)):
        return []
    given, (side, time) = Factor(scale.pattern, scale.factor), left_out
    if _modules(analysed, scale.pattern):
        remedy = f"--module {given} includes it."
    elif analysed.lines or analysed.tree:
        remedy = "--line and --module include it."
    else:
        remedy = "To include it, match their nodes too, whose names end like Backward0."
    message = (
        f"{given} leaves out the backward work of the operators that it matches: "
        f"{duration(time / 1000)} on the {side}, over the recording as traced."
    )
    return [Note(id="backward-left-out", message=message, remedy=remedy)]


def by_place(
    analysed: Analysed, graph: Graph, lines: Sequence[Factor], modules: Sequence[Factor]
) -> tuple[Change, list[Applied]]:
    """All at once, since several of them may share a pause."""
    found = [_line(analysed, graph, given) for given in lines]
    found += [_module(analysed, graph, given) for given in modules]
    parts = [
        (part, given.factor)
        for (part, _), given in zip(found, [*lines, *modules], strict=True)
        if part
    ]
    return charged.scaled_together(graph, parts), [applied for _, applied in found]


def _line(analysed: Analysed, graph: Graph, given: Factor) -> tuple[Charged | None, Applied]:
    applied = _not_yet_applied(given, "line")
    if (lines := analysed.lines) is None:
        applied.unmatched = "the trace has no lines. `tracekit record` records them"
        return None, applied
    chosen = charged.lines_named(lines, given.name)
    applied.names = [str(lines.sites[line]) for line in chosen]
    if len(chosen) > 1:
        raise UsageError(f"{given.name} could be {' or '.join(applied.names)}. Name one of them.")
    if not chosen or (part := charged.of_lines(graph, lines, chosen)).is_empty:
        time = lines.sums(lines.pieces.line, lines.pieces.end - lines.pieces.start)[:-1]
        costliest = ", ".join(str(lines.sites[line]) for line in largest(time, _MOST_NAMES))
        applied.unmatched = "no time is charged to that line"
        if lines.moves.by_function:
            applied.unmatched += ". This trace has only the lines on which functions start"
        if costliest:
            applied.unmatched += f". Those with the most are {costliest}"
        return None, applied
    applied.applies, applied.events = True, part.events
    return part, applied


def _module(analysed: Analysed, graph: Graph, given: Factor) -> tuple[Charged | None, Applied]:
    applied = _not_yet_applied(given, "module")
    if (tree := analysed.tree) is None:
        applied.unmatched = "the trace has no modules. `tracekit record` records them"
        return None, applied
    if not (chosen := _modules(analysed, given.name)):
        known = {name.lower(): name for name in [*analysed.classes.values(), *tree.paths]}
        near = [known[name] for name in get_close_matches(given.name.lower(), known, _MOST_NAMES)]
        advice = f"Try {' or '.join(near)}" if near else "`summarize --show modules` lists them"
        applied.unmatched = f"no module has that path or class. {advice}"
        return None, applied
    for module in chosen[:_MOST_NAMES]:
        path, parent = tree.paths[module], tree.parent[module]
        above = tree.paths[parent] if parent >= 0 else None
        applied.names.append(module_name(path, above, analysed.classes.get(path)))
    if len(chosen) > 1:
        applied.description += f" That holds for each of {len(chosen):,} modules."
    part = charged.of_modules(graph, tree, chosen)
    applied.applies, applied.events = not part.is_empty, part.events
    return part, applied


def _modules(analysed: Analysed, name: str) -> list[int]:
    return charged.modules_named(analysed.tree, analysed.classes, name) if analysed.tree else []


def _not_yet_applied(given: Factor, kind: Literal["line", "module"]) -> Applied:
    description = f"{given.factor:g} times the {kind}'s time, with its backward work and kernels."
    return Applied(change=str(given), kind=kind, description=description, applies=False, events=0)
