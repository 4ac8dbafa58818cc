"""Stores a failed allocation as a trace of its own, which holds that one event."""

import heapq
import os
import threading
import time
import traceback
from collections import Counter
from types import FrameType
from typing import Any

import torch

from tracekit.analysis.lines.files import is_own
from tracekit.record.lines.notes import Sources
from tracekit.record.live.case import LiveCase
from tracekit.record.machine import describe_environment
from tracekit.record.out_of_memory.alive import Census, first_shape
from tracekit.record.out_of_memory.message import allocation_error, refusal_in
from tracekit.record.save import save_event
from tracekit.record.watch.activities import Activity, Arguments, Listener
from tracekit.store.case import Case, Trigger
from tracekit.store.out_of_memory import FailingLine, OutOfMemory
from tracekit.trace.kinds import OUT_OF_MEMORY

_PHASES = {
    Activity.MODEL: "forward",
    Activity.BACKWARD: "backward",
    Activity.SCALED_UPDATE: "optimizer",
    Activity.BATCH: "data",
    Activity.EPOCH: "data",
}
_DEVICE_TYPES = {"cpu": 0, "cuda": 1, "xpu": 12, "mps": 13}
_MOST_BLOCKS, _MOST_MODULES = 10, 20
_OUTSIDE_MODULES, _OTHER_MODULES = "(outside modules)", "(other modules)"


class Failures(Listener):
    """Keeps the failure that ended the script, or else the first. The others are counted.

    While it listens, it learns the shape of an input that fits.
    """

    def __init__(self, case: LiveCase) -> None:
        self._case = case
        self._kept: OutOfMemory | None = None
        self._count = 0
        self._latest: tuple[int, int, int] | None = None
        self._kept_is_latest = False
        self._shape: list[int] | None = None
        self._fitting_shape: list[int] | None = None

    def began(self, activity: Activity, source: Any, arguments: Arguments) -> None:
        if activity is Activity.MODEL and self._shape is None:
            self._shape = first_shape(arguments)

    def step_ended(self) -> None:
        self._fitting_shape, self._shape = self._shape or self._fitting_shape, None

    def is_out_of_memory(self, error: BaseException) -> bool:
        return allocation_error(error) is not None

    def note(self, error: BaseException, activity: Activity | None, step: int, begun: int) -> None:
        """`activity` is None if nothing caught the error. `begun` counts the activities so far."""
        cause = allocation_error(error)
        assert cause
        self._shape = None
        # An error passes each activity that it was raised in, and then the end of the script.
        # It is known by its id, since holding it would keep its tensors alive.
        latest = id(cause), step, begun
        is_new, self._latest = self._latest != latest, latest
        if is_new:
            self._count += 1
            self._kept_is_latest = self._kept is None or activity is None
        if self._kept is None or (activity is None and (is_new or not self._kept_is_latest)):
            self._kept = self._describe(cause, activity, step)
        elif activity is not None:
            return
        self._kept.fatal = activity is None
        self._store(self._kept)

    def finish(self) -> None:
        if self._kept and self._kept.failures != self._count:
            self._store(self._kept)

    def _describe(self, error: BaseException, activity: Activity | None, step: int) -> OutOfMemory:
        refusal, passed = refusal_in(error), list(traceback.walk_tb(error.__traceback__))
        census = Census([frame for frame, _ in passed])
        blocks = census.blocks(refusal.device)
        by_role: Counter[str] = Counter()
        by_module: Counter[str] = Counter()
        for block in blocks:
            by_role[block.role] += block.bytes
            by_module[block.module or _OUTSIDE_MODULES] += block.bytes
        # The message rounds to a hundredth of its unit, so a smaller rest means nothing.
        if (unseen := (refusal.allocated_bytes or 0) - by_role.total()) > by_role.total() / 100:
            by_role["unseen"] = unseen
            by_module[_OUTSIDE_MODULES] += unseen
        modules = dict(by_module.most_common(_MOST_MODULES))
        if rest := by_module.total() - sum(modules.values()):
            modules[_OTHER_MODULES] = rest
        phase = "forward" if census.failing_module else "optimizer" if census.in_optimizer else None
        return OutOfMemory(
            step=step,
            device=refusal.device,
            phase=_PHASES.get(activity, phase) if activity else phase,
            module=census.failing_module,
            line=_users_line(passed),
            requested_bytes=refusal.requested_bytes,
            free_bytes=refusal.free_bytes,
            cached_bytes=refusal.cached_bytes,
            held_bytes=by_role.total(),
            by_role=dict(by_role.most_common()),
            by_module=modules,
            largest=heapq.nlargest(_MOST_BLOCKS, blocks, key=lambda block: block.bytes),
            input_shape=census.input_shape,
            earlier_input_shape=self._fitting_shape,
        )

    def _store(self, failure: OutOfMemory) -> None:
        failure.failures = self._count
        device = torch.device(failure.device)
        started = device.type != "cuda" or torch.cuda.is_initialized()
        case = Case(
            script=self._case.script,
            scenario=self._case.scenario,
            position=failure.step + 1,
            device=failure.device,
            environment=describe_environment(device if started else torch.device("cpu")),
            trigger=Trigger("out-of-memory", failure.step),
            out_of_memory=failure,
        )
        arguments = {
            "Device Type": _DEVICE_TYPES[device.type],
            "Device Id": -1 if device.index is None else device.index,
            "Bytes": failure.requested_bytes or 0,
            "Total Allocated": failure.held_bytes,
            "Total Reserved": failure.held_bytes + failure.cached_bytes
            if failure.cached_bytes
            else 0,
        }
        event = {"ph": "i", "s": "t", "cat": "cpu_instant_event", "name": OUT_OF_MEMORY}
        place = {"pid": os.getpid(), "tid": threading.get_native_id(), "ts": time.time_ns() // 1000}
        folder = self._case.folder_beside("-out-of-memory")
        save_event(folder, case, event | place | {"args": arguments})


def _users_line(passed: list[tuple[FrameType, int]]) -> FailingLine | None:
    """The innermost line of the user's: in the traceback, or among the callers yet to see it."""
    caller = passed[0][0].f_back if passed else None
    callers = list(traceback.walk_stack(caller))[::-1] if caller else []
    own = [(f.f_code, line) for f, line in callers + passed if is_own(f.f_code.co_filename)]
    if not own:
        return None
    (outermost, _), (code, line) = own[0], own[-1]
    main = None if outermost.co_filename.startswith("<") else outermost.co_filename
    sources = Sources([code.co_filename], main, [code])
    site = sources.site(code.co_filename, line, code.co_name)
    text = next((known.text for known in sources.text(site)), None)
    return FailingLine(file=site.file, line=site.line, function=code.co_name, text=text)
