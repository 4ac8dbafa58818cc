"""The process of a trial. It imports torch no sooner than the script does."""

import importlib.machinery
import linecache
import os
import runpy
import sys
import traceback
import types
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import msgspec

from tracekit.analysis.lines.files import is_own
from tracekit.errors import TracekitError
from tracekit.record.messages import Job, Message, Unforkable
from tracekit.record.plan import plan
from tracekit.record.processes import without_our_frames
from tracekit.record.trial.ahead import imported_since
from tracekit.record.trial.messages import OUTPUT_FILE, REPORT_FILE, REQUEST_FILE, Report, Trial
from tracekit.record.watch.stand_ins import AfterImport, StandIn
from tracekit.remedies.survey import Site

if TYPE_CHECKING:
    from tracekit.record.trial.probe import Probe

_OUT_OF_MEMORY = ("OutOfMemoryError", "MemoryError", "can't allocate memory", "out of memory")


def do(job: Job, send: Callable[[Message], None]) -> None:
    os.environ.update(job.variables)
    if job.preloaded and _cannot_use_cuda(job):
        send(Unforkable())
        return
    run = _Run(job)
    try:
        run.start()
    except SystemExit as exit:
        run.end(exit if exit.code else None)
    except BaseException as error:
        run.end(error)
    run.end(None)


def _cannot_use_cuda(job: Job) -> bool:
    from tracekit.record import internals

    return job.options.device != "cpu" and internals.cuda_started_before_fork()


class _Run:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._folder = Path(job.trial or "")
        self._trial = msgspec.json.decode((self._folder / REQUEST_FILE).read_bytes(), type=Trial)
        self._pid = os.getpid()
        self._loaded = set(sys.modules)
        self._probe: Probe | None = None

    def start(self) -> None:
        output = os.open(self._folder / OUTPUT_FILE, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(output, 1)
        os.dup2(output, 2)
        if self._trial.stdin:
            os.dup2(os.open(self._trial.stdin, os.O_RDONLY), 0)
        sys.stdin = os.fdopen(0, closefd=False)
        _stand_in_for_files(self._trial.texts)
        AfterImport("torch", self._watch)
        if self._job.case:
            self._run_scenario(self._job.case)
        else:
            self._run_script()

    def _watch(self) -> None:
        if os.getpid() == self._pid:
            from tracekit.record.trial.probe import Probe

            self._probe = Probe(self._job, self._trial, lambda: self.end(None))

    def _run_script(self) -> None:
        job = self._job
        sys.argv = [job.script, *job.options.arguments]
        if job.module:
            sys.path.insert(0, str(Path.cwd()))
            runpy.run_module(job.module, run_name="__main__", alter_sys=True)
            return
        sys.path.insert(0, str(Path(job.script).resolve().parent))
        module = sys.modules["__main__"] = types.ModuleType("__main__")
        module.__file__ = job.script
        source = self._trial.texts.get(job.script) or Path(job.script).read_bytes()
        exec(compile(source, job.script, "exec", dont_inherit=True), vars(module))

    def _run_scenario(self, case: str) -> None:
        from tracekit.record.machine import choose_device
        from tracekit.record.worker import import_scenarios, set_up

        job, probe = self._job, self._probe
        assert probe
        _, calls = plan(import_scenarios(job, self._trial.texts.get(job.script)), job.options)
        # A new batch size renames its case.
        call = calls.get(case) or next(iter(calls.values()))

        @wraps(call.function)
        def function(**arguments: Any) -> Any:
            generator = call.function(**arguments)
            probe.scenario_began(generator)
            return generator

        device = choose_device(job.options.device)
        probe.drive(set_up(call._replace(function=function), device, ExitStack()))

    def end(self, error: BaseException | None) -> NoReturn:
        """No `except:` of the script's can catch this."""
        if os.getpid() == self._pid:
            report = Report()
            try:
                if self._probe and not error:
                    report = self._probe.report()
                    report.imports = imported_since(self._loaded)
            except Exception as failure:
                error = failure
            if error:
                report = _failure(error, self._job.script)
            (self._folder / REPORT_FILE).write_bytes(msgspec.json.encode(report))
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
        os._exit(0)


def _failure(error: BaseException, script: str) -> Report:
    frames = without_our_frames(error.__traceback__) or error.__traceback__
    traceback.print_exception(type(error), error, frames)
    # The compiler tells of the user's frames apart from its own.
    stack = [*traceback.extract_tb(frames), *(getattr(error, "real_stack", None) or ())]
    own = [frame for frame in stack if is_own(frame.filename) or frame.filename == script]
    said = str(error).strip()
    if "DataLoader worker process" in said:  # The worker's whole traceback follows.
        said = said.rpartition("\n")[2]
    text = said.partition("\n")[0]
    if isinstance(error, SystemExit):
        text = f"the script exited with {text}"
    elif not isinstance(error, TracekitError):
        text = f"{type(error).__name__}: {text}".removesuffix(": ")
    return Report(
        error=text.encode(errors="replace").decode(),
        error_site=Site(own[-1].filename, own[-1].lineno or 1) if own else None,
        out_of_memory=any(sign in text for sign in _OUT_OF_MEMORY),
    )


def _stand_in_for_files(texts: dict[str, str]) -> None:
    """For imports, which then neither read nor write bytecode, and for tracebacks and `inspect`."""
    real = {os.path.realpath(file): text for file, text in texts.items()}

    def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
        def get_code(loader: importlib.machinery.SourceFileLoader, name: str) -> Any:
            if is_own(loader.path) or loader.path in texts:
                text = real.get(os.path.realpath(loader.path))
                if text is not None:
                    return compile(text, loader.path, "exec", dont_inherit=True)
            return original(loader, name)

        return get_code

    if texts:
        StandIn.around(importlib.machinery.SourceFileLoader, "get_code", wrap).on()
    for file, text in texts.items():
        linecache.cache[file] = len(text), None, [f"{line}\n" for line in text.split("\n")], file
