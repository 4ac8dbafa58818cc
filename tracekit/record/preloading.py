"""Loading libraries in a process that others are then forked from."""

import gc
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_NVML_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"
_OLDEST_GENERATION = 2


@contextmanager
def preloading() -> Iterator[None]:
    """What is loaded meanwhile is set aside from the collector, and so from the recorder's looks
    through all objects, each of which would copy every page of the libraries.

    A full collection takes it back first, so that one costs a script what it always does.
    """
    gc.disable()
    yield
    gc.collect()  # The collector learns how many objects there are, and is due no sooner for it.
    gc.freeze()
    _thaw.frozen = gc.get_freeze_count()
    gc.callbacks.append(_thaw)
    gc.enable()


class _Thaw:
    """Hears of each collection. `frozen` counts the objects that the next full one takes back."""

    frozen = 0

    def __call__(self, phase: str, collection: dict[str, int]) -> None:
        if self.frozen and collection["generation"] == _OLDEST_GENERATION:
            if gc.get_freeze_count() <= self.frozen:  # Or else the script has frozen them too.
                gc.unfreeze()
            self.frozen = 0


_thaw = _Thaw()


def collect_since_preloading() -> None:
    """A full collection of the recorder's own, which leaves the libraries aside."""
    frozen, _thaw.frozen = _thaw.frozen, 0
    gc.collect()
    _thaw.frozen = frozen


def run_statements(statements: Iterable[str]) -> None:
    """In such a way that this process can still be forked."""
    # Libraries ask whether CUDA is available as they load; NVML answers without starting it.
    borrowed = _NVML_CHECK not in os.environ
    os.environ.setdefault(_NVML_CHECK, "1")
    for statement in statements:
        with suppress(Exception):  # The fork meets the same error, at the user's own line.
            exec(statement, {"os": os})
    if borrowed:
        del os.environ[_NVML_CHECK]
    flush_output()


@contextmanager
def silenced() -> Iterator[None]:
    """For imports whose remarks a fork would have kept to itself."""
    kept = {stream: os.dup(stream) for stream in (1, 2)}
    with Path(os.devnull).open("wb") as nowhere:
        for stream in kept:
            os.dup2(nowhere.fileno(), stream)
    yield
    for stream, copy in kept.items():
        os.dup2(copy, stream)
        os.close(copy)


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
