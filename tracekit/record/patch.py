"""Standing in for one of torch's functions for a while."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch


@contextmanager
def replaced(owner: object, name: str, function: Callable[..., Any]) -> Iterator[None]:
    """`function` runs eagerly, even where compiled code calls it."""
    original = getattr(owner, name)
    setattr(owner, name, torch.compiler.disable(function))
    try:
        yield
    finally:
        setattr(owner, name, original)
