"""Samples what the first steps compute, to be compared with another run's."""

import random
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tracekit.record import internals
from tracekit.record.machine import seed_everything
from tracekit.record.trial.messages import Results, Trial
from tracekit.record.watch.activities import Activity, Arguments, Listener
from tracekit.record.watch.stand_ins import StandIn
from tracekit.trace.arrays import Array

SAMPLES_OF_A_TENSOR = 256
_OF_ALL_WEIGHTS = 8192
_MOST_TENSORS = 8  # Of a batch or an output, which may hold a cache for every layer.
_MOST_A_STEP = 16  # The first step also has whatever came before the loop.
_NOT_FINITE = 1e30  # JSON has neither NaN nor infinity.


class Sampler(Listener):
    def __init__(self, trial: Trial) -> None:
        self._trial = trial
        self._redraw = trial.redraw
        self._steps: list[dict[str, list[list[float]]]] = [defaultdict(list)]
        self._weights: dict[Tensor, tuple[int, Array | None]] = {}
        self._owners: set[int] = set()
        self._updates: list[float] = []
        self._nudges = torch.Generator().manual_seed(trial.nudge[1] if trial.nudge else 0)
        StandIn.around(*internals.FETCH_SAMPLES, seeded_by_index).on()

    def began(self, activity: Activity, source: Any, arguments: Arguments) -> None:
        if activity is Activity.MODEL:
            if self._redraw is not None:
                seed_everything(self._redraw)
                self._redraw = None
            if isinstance(source, nn.Module):
                self._meet(source, source.parameters())
        elif activity is Activity.UPDATE:
            self._meet(source, (p for group in source.param_groups for p in group["params"]))
        elif activity is Activity.BACKWARD and not internals.in_backward():
            self._note("losses", arguments[0][:1])

    def ended(self, activity: Activity, source: Any, result: Any) -> None:
        if activity is Activity.BATCH:
            self._note("batches", result)
        elif activity is Activity.MODEL:
            self._note("outputs", result)
        elif activity is Activity.BACKWARD and not internals.in_backward():
            # Not at the update: some optimizers run the backward pass, and some alter gradients.
            self._steps[-1]["gradients"] = [
                _sampled(weight.grad, count).tolist()
                for weight, (count, first) in self._weights.items()
                if first is not None and weight.grad is not None
            ]

    def returned(self, result: object) -> None:
        self._note("outputs", result)

    def step_ended(self, afresh: bool) -> None:
        self._steps = [*(self._steps[-1:] if afresh else self._steps), defaultdict(list)]
        if len(self._steps) - 1 == self._trial.steps:
            self._updates = [
                change
                for weight, (count, first) in self._weights.items()
                if first is not None
                for change in (_sampled(weight, count) - first).tolist()
            ]

    def results(self, trains: bool) -> Results:
        """Only the first gradients are of the same weights in every run."""
        steps = self._steps[:-1]

        def of(quantity: str, steps: list[dict[str, list[list[float]]]]) -> list[float]:
            return [value for step in steps for values in step[quantity] for value in values]

        found = {"batches": of("batches", steps)}
        if trains:
            found["losses"] = of("losses", steps)
            found["gradients"] = of("gradients", [s for s in steps if s["gradients"]][:1])
            found["updates"] = self._updates if any(self._updates) else []
        else:
            found["outputs"] = of("outputs", steps)
        return {quantity: values for quantity, values in found.items() if values}

    def _note(self, quantity: str, value: object) -> None:
        tensors = list(tensors_in(value))[:_MOST_TENSORS]
        noted = self._steps[-1][quantity]
        noted.append(
            [x for tensor in tensors for x in _sampled(tensor, SAMPLES_OF_A_TENSOR).tolist()]
        )
        del noted[:-_MOST_A_STEP]

    def _meet(self, owner: object, parameters: Iterable[Tensor]) -> None:
        """Each weight is sampled in proportion to its size."""
        if id(owner) in self._owners:
            return
        self._owners.add(id(owner))
        new = [p for p in parameters if p not in self._weights and not nn.parameter.is_lazy(p)]
        total = sum(weight.numel() for weight in new if weight.requires_grad)
        for weight in new:
            if self._trial.nudge and weight.is_floating_point() and not weight.is_inference():
                noise = torch.randn(weight.shape, generator=self._nudges, device="cpu")
                weight.data += weight.data * (noise * self._trial.nudge[0]).to(weight)
            count = 1 + _OF_ALL_WEIGHTS * weight.numel() // max(total, 1)
            self._weights[weight] = count, _sampled(weight, count) if weight.requires_grad else None


def tensors_in(value: object) -> Iterator[Tensor]:
    for leaf in internals.leaves(value):
        if isinstance(leaf, Mapping):  # Such as a tokenizer's batch, which torch takes for a leaf.
            yield from tensors_in(dict(leaf))
        elif isinstance(leaf, Tensor) and not (leaf.is_meta or leaf.is_nested):
            yield leaf


def _sampled(tensor: Tensor, count: int) -> Array:
    """The same elements whatever the layout, with no copy of the whole."""
    tensor = tensor.detach().to_dense()
    tensor = tensor.dequantize() if tensor.is_quantized else tensor
    if tensor.numel() > count:
        chosen = np.random.default_rng(0).integers(tensor.numel(), size=count)
        indices = np.unravel_index(chosen, tuple(tensor.shape))
        tensor = tensor[tuple(torch.as_tensor(axis, device=tensor.device) for axis in indices)]
    tensor = tensor.abs() if tensor.is_complex() else tensor
    values = tensor.cpu().double().flatten().nan_to_num(_NOT_FINITE, _NOT_FINITE, -_NOT_FINITE)
    return np.array(values.tolist())  # A tensor would count towards the peak.


def seeded_by_index(fetch: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """A batch's augmentation is then the same in a worker as in the main process."""

    def seeded(fetcher: Any, indices: Any) -> Any:
        with _own_random_numbers(zlib.crc32(repr(indices).encode())):
            return fetch(fetcher, indices)

    return seeded


@contextmanager
def _own_random_numbers(seed: int) -> Iterator[None]:
    python, numpy, torchs = random.getstate(), np.random.get_state(), torch.get_rng_state()
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(torchs)
