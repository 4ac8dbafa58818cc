"""Drives the passes with a scenario's step, which runs as often as they ask."""

from collections.abc import Callable

import torch

from tracekit.errors import TracekitError
from tracekit.record import internals
from tracekit.record.cuda_graphs import GraphWatch
from tracekit.record.devices import accelerators_in_use
from tracekit.record.driver import Driver
from tracekit.record.live.obstacles import Rivals
from tracekit.record.options import Options
from tracekit.record.passes import Passes
from tracekit.record.preloading import collect_since_preloading
from tracekit.record.timing import WARMUPS, Step, Steps, drive
from tracekit.record.tracer import Capture, Tracer
from tracekit.record.watch.watch import Watch


class ScenarioDriver(Driver):
    """Nothing watches the step while it is timed. `capture` is the best trace, if one is wanted."""

    endless = True

    def __init__(
        self,
        options: Options,
        wants_trace: bool,
        agree: Callable[[float], float],
        announce: Callable[[str], None],
        graphs: GraphWatch,
    ) -> None:
        self.warmups = WARMUPS if options.warmups is None else options.warmups
        self.watch = Watch()
        self.passes = Passes(self, options)
        self.capture: Capture | None = None
        self._wants_trace, self._agree, self._announce = wants_trace, agree, announce
        self._tracer: Tracer | None = None
        self._rivals = Rivals(self._refuse_rival)
        graphs.making_way = self._rivals.ignoring

    def measure(self, step: Step) -> None:
        self._rivals.on()
        try:
            drive(self._counted(self.passes.run()), step)
        finally:
            if tracer := self.take_tracer():
                tracer.abandon()
            self._rivals.off()

    def _counted(self, passes: Steps[None]) -> Steps[None]:
        try:
            for count in passes:
                self.watch.switch(bool(self.watch.listeners))
                yield count
                self.step += count
        finally:
            passes.close()
            self.watch.switch(False)

    @property
    def tracer(self) -> Tracer | None:
        return self._tracer

    @property
    def wants_trace(self) -> bool:
        return self._wants_trace

    def agree(self, reading: float) -> float:
        return self._agree(reading)

    def announce(self, stage: str) -> None:
        self._announce(stage)

    def accelerators(self) -> list[torch.device]:
        return accelerators_in_use()

    def open_tracer(self) -> bool:
        if internals.profiler_is_on():
            self._refuse_rival()
        collect_since_preloading()
        with self._rivals.ignoring():
            self._tracer = Tracer(self.watch, self.step)
        return True

    def take_tracer(self) -> Tracer | None:
        tracer, self._tracer = self._tracer, None
        return tracer

    def keep(self, capture: Capture) -> None:
        if self.capture:
            self.capture.discard()
        self.capture = capture

    @staticmethod
    def _refuse_rival() -> None:
        raise TracekitError("The scenario starts a profiler of its own. Take that out.")
