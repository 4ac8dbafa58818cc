"""How a report ends: with the commands to run next, ready to paste into a shell."""

import shlex
from collections.abc import Sequence

from tracekit.report.blocks import Block, Command, Paragraph
from tracekit.report.sections.view import View
from tracekit.store.names import displayable
from tracekit.store.pipes import is_pipe

# More paths than this came from a pattern, and the shell's history has the shorter command.
_MOST_ARGUMENTS = 4


def ending(
    notes: list[Block], view: View, paths: Sequence[str], sections: Sequence[str] = ()
) -> list[Block]:
    """The notes, `summarize` of the paths with the first section, and the view's own commands."""
    title = f"Next (or --show {', '.join(sections[1:])}):" if sections[1:] else "Next:"
    show = [f"--show {section}" for section in sections[:1]]
    if show and (len(paths) > _MOST_ARGUMENTS or any(map(_was_piped, paths))):
        commands, title = [], f"Next: add --show and one of {', '.join(sections)}."
    else:
        named = (f"./{p}" if p.startswith("-") and p != "--all-runs" else p for p in paths)
        commands = [Command(["tracekit summarize", *map(_quoted, named), *show])]
    commands += [Command(list(map(_quoted, words))) for words in view.commands]
    return [*notes, Paragraph(title, apart=not notes), *commands]


def _was_piped(path: str) -> bool:
    try:
        return is_pipe(path)
    except OSError:  # It is no file by that name, as `~/traces` or one rank of a merged file.
        return False


def _quoted(word: str) -> str:
    """Reports write the home folder as `~`, which a shell expands only outside quotes."""
    word = displayable(word)
    if word == "~" or word.startswith("~/"):
        return word[:2] + (shlex.quote(word[2:]) if word[2:] else "")
    return shlex.quote(word)
