"""Finding live objects that nothing else leads to."""

import gc
import sys
from typing import Any


def live_instances(*classes: type) -> list[Any]:
    """Judged by their types alone, since `isinstance` would run the code of proxies."""
    wanted, pending = set(), list(classes)
    while pending:
        if id(kind := pending.pop()) not in wanted:
            wanted.add(id(kind))
            pending += type.__subclasses__(kind)
    return [item for item in gc.get_objects() if id(type(item)) in wanted]


def ipython_shell() -> object:
    """None outside IPython, which is never imported for the asking."""
    return getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
