"""One job in a fresh process: import the scenario script, then plan it or measure one case."""

import importlib.machinery
import importlib.util
import inspect
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import msgspec
import torch

from tracekit.errors import TracekitError
from tracekit.record import internals
from tracekit.record.cuda_graphs import GraphWatch
from tracekit.record.machine import choose_device, cuda_is_out_of_reach, seed_everything
from tracekit.record.messages import Job, Measured, Message, Planned, Stage, Stopped, Unforkable
from tracekit.record.model.marks import discover
from tracekit.record.model.one_step import eager_cost
from tracekit.record.passes import Passes
from tracekit.record.plan import Call, PlannedCase, plan
from tracekit.record.privacy import storable_error
from tracekit.record.processes import keep_freed_memory, without_our_frames
from tracekit.record.ranks import agreement
from tracekit.record.scenario_driver import ScenarioDriver
from tracekit.record.source_notes import SourceNotes
from tracekit.record.storing import case_of, store_capture
from tracekit.record.timing import Step
from tracekit.record.tracer import Capture
from tracekit.scenario import Skipped
from tracekit.store.case import Case, Loop, Timing
from tracekit.trace.arrays import age_the_heap

SEED = 0


def do(job: Job, send: Callable[[Message], None]) -> None:
    os.environ.update(job.variables)
    teardown = ExitStack()
    try:
        if job.case is None:
            send(_plan(job))
        else:
            send(Measured(_measure(job, teardown, lambda stage: send(Stage(stage)))))
    except BaseException as error:
        # Sent first: a teardown may wait for ranks that have yet to hear of this.
        send(_stopped(error))
        with suppress(Exception):
            teardown.close()


def _plan(job: Job) -> Planned | Unforkable:
    if internals.cuda_started_before_fork():
        return Unforkable()
    namespace = import_scenarios(job)
    if job.options.device != "cpu" and job.preloaded and cuda_is_out_of_reach():
        return Unforkable()
    on_gpu = choose_device(job.options.device).type == "cuda"
    size = job.options.size or ("full" if on_gpu else "small")
    options = msgspec.structs.replace(job.options, device="cuda" if on_gpu else "cpu", size=size)
    return Planned(plan(namespace, options)[0], options)


def _measure(job: Job, teardown: ExitStack, announce: Callable[[str], None]) -> Timing:
    age_the_heap()
    if job.options.keep_freed_memory:
        keep_freed_memory()
    announce("set-up")
    driver: ScenarioDriver | None = None
    # For the process's life, and from before the script is imported, which may compile.
    SourceNotes(job.options, lambda: driver.step if driver else None, job.script).on()
    planned, calls = plan(import_scenarios(job), job.options)
    if job.case not in calls:
        raise TracekitError("The script no longer declares this case. Record it again.")
    device = choose_device(job.options.device)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    graphs = GraphWatch(wants_traces=job.folder is not None).__enter__()  # for the process's life
    step = set_up(calls[job.case], device, teardown)
    agree = agreement() if job.among_ranks else float
    driver = ScenarioDriver(job.options, job.folder is not None, agree, announce, graphs)
    try:
        driver.measure(step)
        capture, timing = driver.capture, driver.passes.timing
        timing.loop = Loop(
            kind="scenario", traced=capture.span if capture else None, timed=driver.passes.timed
        )
        if capture and job.folder:
            identity = next(case for case in planned.cases if case.name == job.case)
            case = _case(job, identity, capture, driver.passes)
            if agree(capture.discovered.compiled):
                announce("counting")
                _count_eagerly(case, step)
        announce("teardown")
        teardown.close()
        if capture and job.folder:
            store_capture(Path(job.folder), case, capture)
    finally:
        if driver.capture:
            driver.capture.discard()
    return timing


def _case(job: Job, identity: PlannedCase, capture: Capture, passes: Passes) -> Case:
    fields = msgspec.structs.asdict(identity)
    del fields["name"]
    case = case_of(capture, script=Path(job.script).name, **fields)
    case.timings, case.loop = [passes.timing], passes.timing.loop
    case.warnings += passes.warnings
    return case


def _count_eagerly(case: Case, step: Step) -> None:
    """Compiled code hides its modules and its arithmetic, which one eager step shows."""
    try:
        case.model = eager_cost(step, discover(step), ())
    except Exception as error:
        cause = storable_error(error)
        case.warnings.append(
            f"The cost leaves out compiled code, which failed to run eagerly ({cause})."
        )


def import_scenarios(job: Job, text: str | None = None) -> dict[str, Any]:
    """Import the script as a module, with its own folder and the working one on the path.

    `text` stands in for the file's.
    """
    seed_everything(SEED)
    script = Path(job.script)
    sys.path[:0] = (
        [str(Path.cwd())] if job.module else [str(script.resolve().parent), str(Path.cwd())]
    )
    sys.argv = [str(script)]
    name = job.module or script.stem
    if package := name.rpartition(".")[0] if job.module else "":
        importlib.import_module(package)
    if name in sys.modules:
        name += "_scenarios"
    # No bytecode is read or written: its one-second clock would hide a quick edit.
    module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, None))
    module.__file__, module.__package__ = str(script), package
    sys.modules[name] = module
    exec(compile(text or script.read_bytes(), script, "exec", dont_inherit=True), vars(module))
    return vars(module)


def set_up(call: Call, device: torch.device, teardown: ExitStack) -> Step:
    seed_everything(SEED)
    wants_device = "device" in inspect.signature(call.function).parameters
    generator = call.function(**call.arguments, **({"device": device} if wants_device else {}))
    step: Step | None = next(generator, None)
    if not callable(step):
        raise TracekitError(
            f"The scenario yielded {type(step).__name__}, and not a function to measure. "
            "Write `yield step`, without calling it, or call skip()."
        )
    teardown.callback(_tear_down, generator)
    return step


def _tear_down(generator: Iterator[object]) -> None:
    for _ in generator:
        raise TracekitError("The scenario yields twice. Yield one step, and make the rest an axis.")


def _stopped(error: BaseException) -> Stopped:
    if isinstance(error, Skipped):
        return Stopped("skipped", storable_error(error), str(error))
    if isinstance(error, TracekitError):
        return Stopped("failed", storable_error(error), str(error), error.exit_code)
    frames = without_our_frames(error.__traceback__) or error.__traceback__
    details = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
    return Stopped("failed", storable_error(error), details.encode(errors="replace").decode())
