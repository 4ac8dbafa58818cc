"""Notes the loaders, optimizers and models of a loop, and where the user's code makes them."""

import inspect
import os
import platform
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile
from pathlib import Path
from types import FrameType
from typing import Any, Literal
from weakref import WeakSet

import psutil
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from tracekit.analysis.lines.files import is_own
from tracekit.record.devices import main_device
from tracekit.record.trial.results import tensors_in
from tracekit.record.trial.sites import frames_outwards, is_users, site_of, variable_for
from tracekit.record.watch.activities import Activity, Arguments, Listener
from tracekit.record.watch.stand_ins import AfterImport, StandIn
from tracekit.remedies import survey as found
from tracekit.remedies.survey import LoopKind, Site, Survey

Library = Literal["transformers", "lightning"]

# A module, a class in it, and a method that making one of that class calls.
_TRAINERS: dict[tuple[str, str, str], Library] = {
    ("transformers.training_args", "TrainingArguments", "__post_init__"): "transformers",
    ("lightning.pytorch.trainer.trainer", "Trainer", "__init__"): "lightning",
    ("pytorch_lightning.trainer.trainer", "Trainer", "__init__"): "lightning",
}
# Frames of these names lie between a call of a class and its base's constructor.
_CONSTRUCTING = re.compile(r"__init__|__post_init__|wrapper|insert_env_defaults|_noting")
_OBSERVED_STEPS = 3
_FIRST_WITH_TF32 = (8, 0)
_HALF = (torch.float16, torch.bfloat16)


@dataclass
class _Made:
    thing: Any
    site: Site | None
    callers: list[Site] = field(default_factory=list)

    @property
    def fields(self) -> dict[str, Any]:
        return {"name": type(self.thing).__name__, "site": self.site, "callers": self.callers}


@dataclass
class _Step:
    models: dict[nn.Module, found.Model] = field(default_factory=dict)
    optimizers: list[Optimizer] = field(default_factory=list)
    backward: list[Site] | None = None
    outputs: WeakSet[torch.UntypedStorage] = field(default_factory=WeakSet)
    batches: int = 0
    is_half_precision: bool = False
    uses_inference_mode: bool = False


class Surveyor(Listener):
    """Goes by one early step, since the very first also has whatever came before the loop."""

    def __init__(self, script: str) -> None:
        self.scenario: Any = None
        self._script = script
        self._made: dict[int, _Made] = {}
        self._trainer: tuple[Library, _Made] | None = None
        self._held: found.Variable | None = None
        self._loader_of: dict[int, DataLoader[Any]] = {}
        self._loaders: dict[DataLoader[Any], None] = {}
        self._now, self._last, self._earlier, self._steps = _Step(), _Step(), _Step(), 0
        self._stack: list[Site] = []
        self._is_compiled = False
        for kind in (DataLoader, Optimizer):
            StandIn.around(kind, "__init__", partial(self._tap, None)).on()
        for (module, *method), library in _TRAINERS.items():
            AfterImport(module, partial(self._tap_trainer, library, module, *method))

    def _tap_trainer(self, library: Library, module: str, kind: str, method: str) -> None:
        with suppress(AttributeError):  # This version differs, so its script is like any other.
            owner = getattr(sys.modules[module], kind)
            StandIn.around(owner, method, partial(self._tap, library)).on()

    def _tap(self, library: Library | None, original: Callable[..., Any]) -> Callable[..., Any]:
        def _noting(thing: Any, /, *args: Any, **kwargs: Any) -> Any:
            made = self._made[id(thing)] = self._making(thing)
            if library:
                self._trainer = library, made
            return original(thing, *args, **kwargs)

        return _noting

    def _making(self, thing: Any) -> _Made:
        frames = list(frames_outwards())
        for at, frame in enumerate(frames[1:], 1):
            if is_users(frame, self._script):
                own = takewhile(lambda outer: is_users(outer, self._script), frames[at + 1 :])
                return _Made(thing, site_of(frame), [site_of(outer) for outer in own])
            if not _CONSTRUCTING.fullmatch(frame.f_code.co_name) or _makes_another(frame, thing):
                break
        return _Made(thing, None)

    def _frames(self) -> list[FrameType]:
        """The user's, outermost first. A scenario's own is suspended while its step runs."""
        frames = [frame for frame in frames_outwards() if is_users(frame, self._script)]
        suspended = getattr(self.scenario, "gi_frame", None)
        return [*([suspended] if suspended and suspended not in frames else []), *frames[::-1]]

    def compiled_code_began(self, call: object) -> None:
        self._is_compiled = True

    def began(self, activity: Activity, source: Any, arguments: Arguments) -> None:
        step = self._now
        if activity is Activity.BATCH and id(source) in self._loader_of:
            step.batches += 1
            if self._steps < _OBSERVED_STEPS:
                self._loaders[self._loader_of[id(source)]] = None
        if self._steps >= _OBSERVED_STEPS and activity in (Activity.MODEL, Activity.BATCH):
            return
        if activity is Activity.MODEL:
            step.is_half_precision |= any(map(torch.is_autocast_enabled, ("cpu", "cuda")))
            step.uses_inference_mode |= torch.is_inference_mode_enabled()
            if isinstance(source, nn.Module) and source not in step.models:
                step.models[source] = _described(source, self._frames())
        elif activity is Activity.BACKWARD and step.backward is None:
            step.backward = [site_of(frame) for frame in self._frames()]
        elif activity is Activity.UPDATE and source not in step.optimizers:
            step.optimizers.append(source)

    def ended(self, activity: Activity, source: Any, result: Any) -> None:
        if activity is Activity.EPOCH:
            self._loader_of[id(result)] = source
        elif activity is Activity.MODEL and (model := self._now.models.get(source)):
            with suppress(RuntimeError, NotImplementedError):  # It has no storage.
                self._now.outputs.update(one.untyped_storage() for one in tensors_in(result))
            if isinstance(result, Tensor) and result.is_floating_point():
                model.returns_tensor = self._is_called_directly()
                self._now.is_half_precision |= result.dtype in _HALF
            else:
                model.returns_tensor = False

    def _is_called_directly(self) -> bool:
        """Whether the user's code gets the model's output, and not a library's function of it."""
        within = takewhile(lambda frame: not is_users(frame, self._script), frames_outwards())
        packages = (frame.f_globals.get("__name__", "").partition(".")[0] for frame in within)
        return set(packages) <= {"torch", "tracekit"}

    def step_ended(self, afresh: bool) -> None:
        self._steps = 1 if afresh else self._steps + 1
        if self._steps == 1:
            self._loaders.clear()
        if self._steps <= _OBSERVED_STEPS:
            frames = self._frames()
            self._earlier, self._last = self._last, self._now
            self._stack = [site_of(frame) for frame in frames]
            if self._trainer and not self._trainer[1].site:
                self._held = variable_for(self._trainer[1].thing, frames)
        self._now = _Step()

    def survey(self, loop: LoopKind) -> Survey:
        step = self._last
        weights = [weight for model in step.models for weight in model.parameters()]
        device = main_device(weights)
        capability = torch.cuda.get_device_capability(device) if device.type == "cuda" else (0, 0)
        is_modern = capability >= _FIRST_WITH_TF32
        settings = self._trainer[1].thing if self._trainer else None
        return Survey(
            loop=loop,
            files=self._files(),
            arguments=sys.argv[1:],
            stack=self._stack,
            backward=step.backward or [],
            models=list(step.models.values()),
            loaders=[self._loader(loader) for loader in self._loaders],
            optimizers=[self._optimizer(optimizer) for optimizer in step.optimizers],
            trainer=self._described_trainer(),
            batches_a_step=step.batches,
            device=device.type,
            device_bytes=torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else None,
            cores=_cores(),
            threads=torch.get_num_threads(),
            has_bfloat16=_cpu_has_bfloat16() if device.type == "cpu" else is_modern,
            has_tf32=is_modern and not torch.version.hip,
            has_plain_malloc=_has_plain_malloc(),
            trains=step.backward is not None or bool(step.optimizers),
            keeps_outputs=bool(self._earlier.outputs - step.outputs),
            is_compiled=self._is_compiled,
            is_half_precision=step.is_half_precision
            or any(weight.dtype in _HALF for weight in weights)
            or any(getattr(settings, name, False) for name in ("bf16", "fp16")),
            uses_tf32=_uses_tf32(),
            uses_cudnn_benchmark=torch.backends.cudnn.benchmark,
            uses_inference_mode=step.uses_inference_mode,
        )

    def _files(self) -> list[str]:
        modules = list(sys.modules.values())
        loaded = (getattr(module, "__dict__", {}).get("__file__") for module in modules)
        own = [file for file in loaded if isinstance(file, str) and is_own(file)]
        on_stack = [site.file for site in self._stack]
        return [f for f in dict.fromkeys([self._script, *on_stack, *own]) if Path(f).is_file()]

    def _fields(self, thing: object) -> dict[str, Any]:
        made = self._made.get(id(thing)) or _Made(thing, None)
        return made.fields

    def _loader(self, loader: DataLoader[Any]) -> found.Loader:
        """Accelerate and Lightning make a loader of their own, like the one that they are given."""
        made = [one for one in self._made.values() if one.site]
        alike = (one.thing for one in made if getattr(one.thing, "dataset", 0) is loader.dataset)
        own = loader if self._fields(loader)["site"] else next(alike, loader)
        samples = None
        with suppress(TypeError, NotImplementedError):
            samples = len(loader.dataset)  # type: ignore[arg-type]
        return found.Loader(
            **self._fields(own),
            workers=loader.num_workers,
            pinned=loader.pin_memory,
            batch_size=own.batch_size or getattr(loader.batch_sampler, "batch_size", None),
            samples=samples,
        )

    def _optimizer(self, optimizer: Optimizer) -> found.Optimizer:
        takes = inspect.signature(type(optimizer).__init__).parameters
        options = {n: optimizer.defaults.get(n) for n in ("fused", "foreach") if n in takes}
        return found.Optimizer(**self._fields(optimizer), options=options)

    def _described_trainer(self) -> found.Trainer | None:
        if not self._trainer:
            return None
        library, made = self._trainer
        checkpoints = bool(getattr(made.thing, "gradient_checkpointing", False))
        return found.Trainer(
            **made.fields, library=library, held=self._held, checkpoints=checkpoints
        )


def _makes_another(frame: FrameType, thing: object) -> bool:
    """Whether this is the constructor of an object that makes `thing` as a part of itself."""
    return frame.f_code.co_name == "__init__" and frame.f_locals.get("self", thing) is not thing


def _described(model: nn.Module, frames: list[FrameType]) -> found.Model:
    filters = [m.weight for m in model.modules() if isinstance(m, nn.Conv2d | nn.ConvTranspose2d)]
    filters = [weight for weight in filters if not nn.parameter.is_lazy(weight)]
    return found.Model(
        variable=variable_for(model, frames),
        calls=[site_of(frame) for frame in frames],
        convolves=bool(filters),
        is_channels_last=all(w.is_contiguous(memory_format=torch.channels_last) for w in filters),
        checkpoints=getattr(model, "is_gradient_checkpointing", False) is True,
    )


def _cores() -> int:
    """Physical ones, within this process's affinity and its container's quota."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    with suppress(AttributeError):
        limits.append(len(os.sched_getaffinity(0)))
    with suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        limits.append(max(quota // period, 1))
    return min(limits)


def _cpu_has_bfloat16() -> bool:
    """Emulated, it is many times slower than float32."""
    with suppress(OSError):
        return bool(re.search(r"\b(avx512_|amx_)?bf16\b", Path("/proc/cpuinfo").read_text()))
    return False


def _has_plain_malloc() -> bool:
    """glibc's, with its own thresholds."""
    others = " ".join(os.environ.get(name, "") for name in ("LD_PRELOAD", "GLIBC_TUNABLES"))
    is_set_up = "malloc" in others or "MALLOC_TRIM_THRESHOLD_" in os.environ
    return platform.libc_ver()[0] == "glibc" and not is_set_up


def _uses_tf32() -> bool:
    try:
        return torch.get_float32_matmul_precision() != "highest"
    except RuntimeError:  # It was set through `fp32_precision`, which torch will not mix with this.
        return True
