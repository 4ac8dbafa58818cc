"""Keeps users' text inert in a terminal, a Markdown page and a spreadsheet."""

import re

_MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]<>|&~$@#]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")


def printable(text: str) -> str:
    """Spell out control characters, so that they cannot move the cursor or start a line."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def markdown(text: str) -> str:
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", printable(text))


def spreadsheet(text: str) -> str:
    """A leading apostrophe stops a cell from being run as a formula."""
    text = printable(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
