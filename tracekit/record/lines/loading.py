"""Samples what a DataLoader spends its time on, in its workers or in the loop's own thread."""

import json
import os
import shutil
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

from tracekit.record import internals
from tracekit.record.lines.frames import frame_of
from tracekit.record.lines.trail import OwnFiles, stack
from tracekit.record.watch.activities import Activity, Arguments, Listener
from tracekit.record.watch.stand_ins import StandIn
from tracekit.record.watch.watch import Watch

_PAUSE_SECONDS = 0.002
_PAUSE_IN_LOOP_SECONDS = 0.005  # There each look holds the step up, and the lines are followed.
_DORMANT_SECONDS = 0.02
# By default a thread waits 5 ms for its turn, and so would see only the calls that give way.
_SWITCH_SECONDS = 0.0002
_TRANSFORMS = ("__call__", "forward", "transform", "_transform")
_WANTED = "wanted"


class Sample(NamedTuple):
    """The innermost line of the user's, if any, and the installed class that runs beneath it."""

    frame: tuple[str, int, str] | None
    within: str | None


class LoaderSamples(Listener):
    """Workers that start while this is on get a thread, which sleeps except during a trace."""

    def __init__(self, own: OwnFiles) -> None:
        self._own = own
        self._folder: Path | None = None
        self._is_wanted = False
        self._here: Counter[Sample] = Counter()
        self._earlier: Counter[Sample] = Counter()
        self._loading: int | None = None
        self._batch_began = threading.Event()
        self._sampler: threading.Thread | None = None
        slot = internals.WORKERS_START.find()
        self._stand_in = StandIn.around(*slot, self._starting_workers) if slot else None

    def on(self) -> None:
        if self._stand_in:
            self._stand_in.on()

    def off(self, in_child: bool = False) -> None:
        if self._stand_in:
            self._stand_in.off()
        folder, self._folder = self._folder, None
        if not in_child:
            self._want(False)
            if folder:
                shutil.rmtree(folder, ignore_errors=True)

    @contextmanager
    def sampling(self, watch: Watch) -> Iterator[None]:
        watch.listeners = (self, *watch.listeners)
        self._earlier += self.counts()
        self._want(True)
        process = os.getpid()
        try:
            yield
        finally:
            watch.listeners = tuple(other for other in watch.listeners if other is not self)
            if os.getpid() == process:
                self._want(False)

    def _want(self, wanted: bool) -> None:
        self._is_wanted = wanted
        if not wanted and self._sampler:
            self._sampler = self._loading = None
            self._batch_began.set()
        with suppress(OSError):
            if self._folder and wanted:
                (self._folder / _WANTED).touch()
            elif self._folder:
                (self._folder / _WANTED).unlink()

    def counts(self) -> Counter[Sample]:
        """Since sampling last began."""
        counts = Counter(dict(self._here))
        for path in self._folder.glob("*.jsonl") if self._folder else ():
            with suppress(OSError):
                *whole, _ = path.read_text(encoding="utf-8").split("\n")
                for text, count in Counter(whole).items():
                    frame, within = json.loads(text)
                    counts[Sample(frame and tuple(frame), within)] += count
        return counts - self._earlier

    def _starting_workers(self, original: Callable[..., None]) -> Callable[..., None]:
        def start(*args: Any, **kwargs: Any) -> None:
            slot, stand_in = internals.WORKER_LOOP.find(), None
            with suppress(OSError):
                self._folder = self._folder or Path(tempfile.mkdtemp(prefix="tracekit-"))
                self._want(self._is_wanted)
            if slot and self._folder:
                stand_in = StandIn(*slot, _Worker(self._folder, self._own, getattr(*slot)))
                stand_in.on()
            try:
                original(*args, **kwargs)
            finally:
                if stand_in:
                    stand_in.off()

        return start

    def began(self, activity: Activity, source: Any, arguments: Arguments) -> None:
        if activity is Activity.BATCH and self._is_wanted and not internals.has_workers(source):
            self._loading = threading.get_ident()
            if self._sampler is None:
                self._sampler = threading.Thread(target=self._sample, name="tracekit", daemon=True)
                self._sampler.start()
            self._batch_began.set()

    def ended(self, activity: Activity, source: Any, result: Any) -> None:
        if activity is Activity.BATCH:
            self._loading = None

    def raised(self, activity: Activity, source: Any, error: BaseException) -> None:
        self.ended(activity, source, None)

    def _sample(self) -> None:
        while self._sampler is threading.current_thread() and self._batch_began.wait():
            self._batch_began.clear()
            while thread := self._loading:
                time.sleep(_PAUSE_IN_LOOP_SECONDS)
                if sample := _look(thread, self._own):
                    self._here[sample] += 1


@dataclass
class _Worker:
    """Stands for torch's function. A worker that is not forked finds that in its own torch."""

    folder: Path
    own: OwnFiles
    loop: Callable[..., None] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Worker, (self.folder, self.own)

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        slot = internals.WORKER_LOOP.find()
        assert slot
        sample = threading.Thread(target=self._sample, args=[threading.get_ident()], daemon=True)
        with suppress(RuntimeError):  # There may be no room for another thread.
            sample.start()
        (self.loop or getattr(*slot))(*args, **kwargs)

    def _sample(self, thread: int) -> None:
        path, wanted = self.folder / f"{threading.get_native_id()}.jsonl", self.folder / _WANTED
        with suppress(OSError):
            while self.folder.exists():
                if not wanted.exists():
                    time.sleep(_DORMANT_SECONDS)
                    continue
                with path.open("a", buffering=1, encoding="utf-8") as file, _taking_turns_quickly():
                    while wanted.exists():
                        time.sleep(_PAUSE_SECONDS)
                        if sample := _look(thread, self.own):
                            file.write(json.dumps(sample) + "\n")


@contextmanager
def _taking_turns_quickly() -> Iterator[None]:
    before = sys.getswitchinterval()
    sys.setswitchinterval(_SWITCH_SECONDS)
    ours = sys.getswitchinterval()
    try:
        yield
    finally:
        if sys.getswitchinterval() == ours:
            sys.setswitchinterval(before)


def _look(thread: int, own: OwnFiles) -> Sample | None:
    """None unless that thread is fetching a batch."""
    line, transform, dataset = None, None, None
    for frame in stack(frame_of(thread)):
        code = frame.f_code
        if internals.is_fetch(code):
            return Sample(line, transform or dataset)
        if line is None and own[code.co_filename]:
            line = code.co_filename, frame.f_lineno or code.co_firstlineno, code.co_name
        elif line is None and code.co_name in _TRANSFORMS:
            transform = transform or _class_of(frame)
        elif line is None and code.co_name == "__getitem__":
            dataset = _class_of(frame)
    return None


def _class_of(frame: FrameType) -> str:
    """Python 3.10 names only a function's file."""
    name = getattr(frame.f_code, "co_qualname", "").rpartition(".")[0].rpartition(".")[2]
    return name or Path(frame.f_code.co_filename).name
