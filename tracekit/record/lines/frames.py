"""Another thread's stack, read without harm to that thread."""

import gc
import sys
from itertools import accumulate, chain, repeat, takewhile
from operator import attrgetter, methodcaller
from types import CodeType, FrameType
from typing import Any, NamedTuple, cast

_CALL = methodcaller("__call__")
_POSITION = attrgetter("f_code", "f_lineno", "f_lasti")


class _Copy(NamedTuple):
    f_code: CodeType
    f_lineno: int | None
    f_lasti: int
    f_back: "_Copy | None"


def frame_of(thread: int) -> FrameType | None:
    """A copy of the thread's running frame and its callers, with their code and positions only.

    A real frame would keep its tensors alive for as long as this thread is held up. And before
    Python 3.12 a collection can start inside `sys._current_frames`, which holds a lock: a finalizer
    that then lets another thread run deadlocks the process. So the reading is a chain of iterators
    that one call from C runs through, with the collector off and no other thread in between.
    """
    pause, resume = ([gc.disable], [gc.enable]) if gc.isenabled() else ([], [])
    innermost: Any = map(methodcaller("get", thread), map(_CALL, [sys._current_frames]))
    frames = takewhile(bool, accumulate(chain(innermost, repeat("f_back")), getattr))
    positions = list(chain(map(_CALL, pause), map(_POSITION, frames), map(_CALL, resume)))
    copy = None
    for code, line, offset in filter(None, reversed(positions)):
        copy = _Copy(code, line, offset, copy)
    return cast("FrameType | None", copy)
