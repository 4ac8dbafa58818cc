"""`tracekit.profile`: a model's cost, latency and peak memory, in one call."""

import random
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from itertools import accumulate
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.random import fork_rng
from torch.utils._pytree import tree_map_only

from tracekit import wording
from tracekit.errors import TracekitError, UsageError
from tracekit.record.model.cost import count_cost, tensors_in
from tracekit.record.model.modules import Discovered, name_modules, storages
from tracekit.record.profiler import new_profiler, operators_unrecorded
from tracekit.record.timing import WARMUPS, Step, Stopwatch
from tracekit.report import units
from tracekit.report.escape import printable
from tracekit.store.case import ModelCost

_Layer = type[nn.Module]

_STATISTICS: dict[str, Callable[[list[float]], float]] = {
    "median": statistics.median,
    "mean": statistics.fmean,
}


@dataclass(frozen=True, repr=False)
class Profile:
    """What `profile` found. `cost` has the backward pass and every module. None is unknown."""

    model: str
    device: str
    cost: ModelCost
    statistic: str
    samples_us: list[float]
    peak_bytes: int | None

    @property
    def parameters(self) -> int:
        return self.cost.parameters

    @property
    def trainable_parameters(self) -> int:
        return self.cost.trainable_parameters

    @property
    def macs(self) -> int | None:
        return self.cost.forward_macs

    @property
    def flops(self) -> int | None:
        return self.cost.forward_flops

    @property
    def latency_us(self) -> float | None:
        return _STATISTICS[self.statistic](self.samples_us) if self.samples_us else None

    def __repr__(self) -> str:
        cost = self.cost
        rows = {
            "parameters": f"{cost.parameters:,} ({cost.trainable_parameters:,} trainable)",
            "forward": _arithmetic(cost.forward_macs, cost.forward_flops),
        }
        if cost.backward_macs is not None:
            rows["backward"] = _arithmetic(cost.backward_macs, cost.backward_flops)
        if self.samples_us:
            basis = f"{self.statistic} of {len(self.samples_us)}"
            if len(self.samples_us) > 1:
                basis += f", std {units.time(statistics.stdev(self.samples_us))}"
            rows["latency"] = f"{units.time(self.latency_us)} ({basis})"
        if self.peak_bytes is not None:
            rows["peak memory"] = wording.size(self.peak_bytes)
        if cost.uncounted_operators:
            rows["not counted"] = ", ".join(cost.uncounted_operators)
        lines = [f"  {label:<13}{printable(value)}" for label, value in rows.items()]
        return "\n".join([f"{self.model} on {self.device}", *lines])


def _arithmetic(macs: int | None, flops: int | None) -> str:
    if macs is None:
        return "unknown"
    return f"{units.metric(macs, 'MACs')}, {units.metric(flops, 'FLOPs')}"


def profile(
    model: nn.Module,
    args: object = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    warmups: int = WARMUPS,
    samples: int | None = None,
    device: str | torch.device | None = None,
    statistic: Literal["median", "mean"] = "median",
    ignore: _Layer | list[_Layer] | tuple[_Layer, ...] | set[_Layer] = (),
    train: bool = False,
) -> Profile:
    """Measure `model(*args, **kwargs)`, and leave the model and its inputs as they were.

    args: the positional arguments as a tuple or list, or a lone one.
    samples: how many timings to take; by default 10 to 30, as time allows.
    device: where to measure; by default where the model is.
    statistic: how the samples become `latency_us`.
    ignore: layer types to leave out of the parameters, MACs and FLOPs. They still run.
    train: measure forward and backward in training mode, instead of inference in eval mode.
    """
    ignored = tuple(ignore) if isinstance(ignore, (list, tuple, set)) else (ignore,)
    _check(model, warmups, samples, statistic, ignored)
    inputs = (args if type(args) in (tuple, list) else (args,), dict(kwargs or {}))
    target = _choose_device(model, inputs, device)
    with (
        torch.inference_mode(False),
        torch.set_grad_enabled(train),
        _keeping_random_state(target),
        _on_loan(model, None if device is None else target),
    ):
        for module in model.modules():
            module.training = train  # Not `train()`: some LoRA layers rewrite their weights there.
        inputs = tree_map_only(Tensor, _copier(target), inputs)
        step = partial(_train if train else _infer, model, *inputs)
        modules = name_modules([model])
        samples_us, peak = [], None
        if target.type != "meta":
            samples_us = _time(step, target, warmups, samples)
            peak = _peak_bytes(step, target, [*model.parameters(), *model.buffers(), inputs])
        cost = count_cost(step, Discovered(modules), ignored)
    return Profile(next(iter(modules)), str(target), cost, statistic, samples_us, peak)


def _check(
    model: object, warmups: int, samples: int | None, statistic: str, ignored: tuple[object, ...]
) -> None:
    if not isinstance(model, nn.Module):
        raise UsageError(f"model must be a torch.nn.Module, not a {type(model).__name__}.")
    if any(map(nn.parameter.is_lazy, [*model.parameters(), *model.buffers()])):
        raise UsageError("The model has lazy layers with no size yet. Call it once first.")
    if warmups < 0:
        raise UsageError(f"warmups must be 0 or more, not {warmups}.")
    if samples is not None and samples < 1:
        raise UsageError(f"samples must be 1 or more, not {samples}.")
    if statistic not in _STATISTICS:
        raise UsageError(f"statistic must be 'median' or 'mean', not {statistic!r}.")
    for kind in ignored:
        if not (isinstance(kind, type) and issubclass(kind, nn.Module)):
            raise UsageError(f"ignore takes layer types such as torch.nn.ReLU, not {kind!r}.")


def _choose_device(
    model: nn.Module, inputs: object, wanted: str | torch.device | None
) -> torch.device:
    if wanted is None:
        tensors = tensors_in([*model.parameters(), *model.buffers(), inputs])
        return next((tensor.device for tensor in tensors), torch.device("cpu"))
    try:
        return torch.empty(0, device=wanted).device
    except (RuntimeError, AssertionError) as error:
        reason = str(error).partition("\n")[0]
        raise TracekitError(
            f"The device {str(wanted)!r} cannot be used ({reason}). "
            "Leave `device` out to measure the model where it is."
        ) from error


def _infer(model: nn.Module, args: Iterable[object], kwargs: dict[str, Any]) -> None:
    model(*args, **kwargs)


def _train(model: nn.Module, args: Iterable[object], kwargs: dict[str, Any]) -> None:
    """Takes gradients without storing them, so neither `.grad` nor its hooks are touched."""
    outputs = [out for out in tensors_in(model(*args, **kwargs)) if out.requires_grad]
    if not outputs:
        raise UsageError("No output of the model needs a gradient. Leave train=True out.")
    # A model that returns its loss beside its predictions is trained through the loss.
    outputs = [out for out in outputs if out.dim() == 0] or outputs
    leaves = [t for t in tensors_in([*model.parameters(), args, kwargs]) if t.requires_grad]
    torch.autograd.grad(outputs, leaves, list(map(torch.ones_like, outputs)), allow_unused=True)


def _time(step: Step, device: torch.device, warmups: int, samples: int | None) -> list[float]:
    stopwatch = Stopwatch()
    if device.type != "cpu":
        stopwatch = Stopwatch(partial(torch.accelerator.synchronize, device))
    quickest_us = min((stopwatch.time(step) for _ in range(warmups)), default=0)
    return stopwatch.sample(step, stopwatch.calibrate(step, quickest_us, samples))


def _peak_bytes(step: Step, device: torch.device, held: object) -> int | None:
    """What `held` takes, plus the most that a step adds. The process's other tensors stay out."""
    if torch.autograd._profiler_enabled() or device.type not in ("cpu", "cuda"):
        return None  # Profilers do not nest, and starting one would end the caller's.
    with new_profiler(cuda=False) as profiler, operators_unrecorded():
        step()
    events = profiler.profiler.kineto_results.events()
    index = device.index if device.type == "cuda" else -1
    changes = [e for e in events if e.name() == "[memory]" and e.device_index() == index]
    changes.sort(key=lambda event: event.start_ns())
    before = {
        storage.data_ptr(): storage.nbytes()
        for tensor in tensors_in(held)
        for storage in storages(tensor)
        if storage.device == device
    }
    return max(accumulate((event.nbytes() for event in changes), initial=sum(before.values())))


def _copier(device: torch.device | None) -> Callable[[Tensor], Tensor]:
    """A tensor that appears twice, as tied weights do, is copied once."""

    @cache
    def convert(tensor: Tensor) -> Tensor:
        moved = tensor.detach().to(device, copy=True)
        if isinstance(tensor, nn.Parameter):
            return nn.Parameter(moved, tensor.requires_grad)
        return moved.requires_grad_(tensor.requires_grad)

    return convert


@contextmanager
def _on_loan(model: nn.Module, device: torch.device | None) -> Iterator[None]:
    """Let the model run on `device` with copies of its buffers, then put all back."""
    modules = [(module, module.training, dict(vars(module))) for module in model.modules()]
    copied = _copier(device)
    swapped: list[tuple[Any, str, Tensor | None]] = []
    table: Any
    try:
        for module in model.modules():
            for table in (module._parameters, module._buffers):
                for name, tensor in list(table.items()):
                    swapped.append((table, name, tensor))
                    if tensor is not None and (
                        table is module._buffers or device not in (None, tensor.device)
                    ):
                        table[name] = copied(tensor)
        yield
    finally:
        for table, name, tensor in swapped:
            table[name] = tensor
        for module, training, attributes in modules:
            vars(module).clear()
            vars(module).update(attributes)
            module.training = training


@contextmanager
def _keeping_random_state(device: torch.device) -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    on_host = device.type in ("cpu", "meta")
    torch_state = fork_rng([]) if on_host else fork_rng([device], device_type=device.type)
    try:
        with torch_state:
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
