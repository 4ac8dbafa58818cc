"""Mends the invalid JSON that Kineto is known to write."""

import json
import re
from contextlib import suppress
from typing import Any

import msgspec

_KEY = r'"([^"\n]*)"\s*:\s*'
# Kineto pastes text between quotes unescaped, so only what follows tells where a string ends.
# These are compiled on first use, which most traces never come to.
_NAME = r'(?s)("name"\s*:\s*)"(.*?)"(?=\s*,\s*"(?:pid|tid|ph|cat|ts)"\s*:)'
_ENTRY = (
    rf"(?si){_KEY}"
    r'(?:"(.*?)(?:"(?=\s*(?:,\s*"[^"\n]*"\s*:|\}[\s}]*\Z))|\Z)|(?=[,}]))'
    r"|(?<=[:,\[\s])(?:[-+]?(?:inf(?:inity)?|nan)|N/A)(?=\s*[,}\]])"
)
_WHOLE_NUMBER = _KEY + r"(-?\d{1,18})(?=\s*[,}])"
_ARGS = r',\s*"args"\s*:'
_METADATA_LINE = r'(?m)^[ \t\],]*"([^"\n]*)": ?(.*)$'
_NEEDED_KEY = r'"(distributedInfo|deviceProperties|baseTimeNanoseconds)"\s*:\s*'

_check = msgspec.json.Decoder(msgspec.Raw).decode


def is_json(text: str | bytes) -> bool:
    try:
        _check(text.decode() if isinstance(text, bytes) else text)
    except (msgspec.DecodeError, UnicodeError):
        return False
    return True


def _quoted(content: str) -> str:
    """Keep a sound string as it is; in a broken one, backslashes and quotes are plain text."""
    as_written = f'"{content}"'
    return as_written if is_json(as_written) else json.dumps(content)


def _mend_entry(entry: re.Match[str]) -> str:
    key, content = entry.groups()
    if key is None:
        return "null"
    return f"{_quoted(key)}: {'null' if content is None else _quoted(content)}"


def mend_event(written: bytes) -> bytes | None:
    """One event as valid JSON, or None if it is past mending."""
    text = written.decode(errors="replace")
    if not is_json(text):
        text = re.sub(_NAME, lambda name: name[1] + _quoted(name[2]), text, count=1)
    if not is_json(text):
        text = re.sub(_ENTRY, _mend_entry, text)
    if not is_json(text) and (args := re.search(_ARGS, text)):
        # The links between events are whole numbers, and can be saved from any wreck.
        numbers = {key: int(value) for key, value in re.findall(_WHOLE_NUMBER, text[args.end() :])}
        text = f"{text[: args.end()]}{json.dumps(numbers)}}}"
    return text.encode() if text.startswith("{") and is_json(text) else None


def parse_metadata(written: bytes) -> tuple[dict[str, Any], list[str]] | None:
    """The top-level object and the keys that had to be left out; None if that is not enough.

    Kineto gives each entry a line of its own, so a line that cannot stand alone is the bad one.
    """
    text = written.decode(errors="replace")
    left_out: list[str] = []

    def drop_if_broken(line: re.Match[str]) -> str:
        key, value = line[1], line[2].rstrip()
        bare = value.removesuffix(",")
        if value in ("", "[", "{") or any(
            is_json(f'{{"":{bare}{closing}') for closing in ("}", "")
        ):
            return line[0]
        left_out.append(key)
        return '"":0' + ("," if value != bare else "}" if line.end() == len(text) else "")

    if not is_json(text):
        text = re.sub(_METADATA_LINE, drop_if_broken, text)
    try:
        metadata = json.loads(text, strict=False)
    except ValueError:
        return None
    return (metadata, left_out) if isinstance(metadata, dict) else None


def salvage_metadata(written: bytes) -> dict[str, Any]:
    """The keys that figures depend on, from text that cannot be parsed as a whole."""
    text = written.decode(errors="replace")
    values = {}
    for key, position in {
        found[1]: found.end() for found in re.finditer(_NEEDED_KEY, text)
    }.items():
        with suppress(ValueError):
            values[key] = json.JSONDecoder().raw_decode(text, position)[0]
    return values
