"""The annotations with which vLLM and SGLang mark a step, and what they say of its batch."""

import re

import numpy as np
from msgspec import Struct

from tracekit.trace.arrays import Array
from tracekit.trace.table import Trace

_PREFIXES = ("execute_", "step[")
_COUNT = r"(\d{1,15})"
# Requests(tokens) for each stage. The detailed form has "sq" before the tokens, and more after.
_VLLM = (
    rf"execute_(?:\d+_)?context_{_COUNT}\((?:sq)?{_COUNT}[^)]*\)"
    rf"_generation_{_COUNT}\((?:sq)?{_COUNT}"
)
# The earlier form counts requests alone. A cached one is decoding, or still in a long prompt.
_EARLIER_VLLM = rf"execute_new_{_COUNT}_cached_{_COUNT}$"
_SGLANG = rf"step\[([A-Z_0-9]+) bs={_COUNT}(?: toks={_COUNT})?"
_STAGE_OF = {  # by whether a step has prefill tokens, and decode tokens
    (True, False): "prefill",
    (False, True): "decode",
    (True, True): "mixed",
    (False, False): "other",
}


class Batch(Struct, frozen=True):
    engine: str
    stage: str
    requests: int
    tokens: int | None
    prefill_tokens: int | None = None
    decode_tokens: int | None = None


def batch_of(name: str) -> Batch | None:
    if not name.startswith(_PREFIXES):
        return None
    if found := re.match(_VLLM, name):
        prefilling, prefill, decoding, decode = map(int, found.groups())
        stage = _STAGE_OF[prefill > 0, decode > 0]
        return Batch("vLLM", stage, prefilling + decoding, prefill + decode, prefill, decode)
    if found := re.match(_EARLIER_VLLM, name):
        new, cached = map(int, found.groups())
        stage = _STAGE_OF[new > 0, cached > 0]
        if new:
            return Batch("vLLM", stage, new + cached, None, None, cached)
        return Batch("vLLM", stage, cached, cached, 0, cached)
    if found := re.match(_SGLANG, name):
        mode, requests, tokens = found[1], int(found[2]), int(found[3]) if found[3] else None
        if mode == "DECODE":
            return Batch("SGLang", "decode", requests, requests, 0, requests)
        if mode == "EXTEND":
            return Batch("SGLang", "prefill", requests, tokens, tokens, 0)
        return Batch("SGLang", "mixed" if mode == "MIXED" else "other", requests, tokens)
    return None


def server_rows(trace: Trace) -> Array:
    """The host rows of a server's steps, in order. One that starts in another is part of it."""
    host = trace.host
    marks = trace.named(host, batch_of, starting=_PREFIXES)
    rows = np.flatnonzero(marks & ~host.detached)
    if len(rows) < 2:
        return rows
    rows = rows[np.argsort(host.start[rows], kind="stable")]
    busy_until = np.append(0, np.maximum.accumulate(host.end[rows]))[:-1]
    return rows[host.start[rows] >= busy_until]
