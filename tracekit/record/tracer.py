"""Taking a trace: a profiler session, the marks in it, and what was in memory meanwhile."""

import shutil
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import torch

from tracekit.record.compiled.kernels import KernelMarks, opaque_warning
from tracekit.record.cpu_blocks import CpuBlocks
from tracekit.record.cut import Cut
from tracekit.record.devices import main_device, profiled_accelerator
from tracekit.record.folders import scratch_folder
from tracekit.record.lines.following import LineFollowing
from tracekit.record.model.marks import ModuleFinder
from tracekit.record.model.modules import Discovered, resident
from tracekit.record.session import Session
from tracekit.record.source_notes import SourceNotes
from tracekit.record.watch.watch import Watch
from tracekit.store.case import Resident
from tracekit.store.lines import Loading

# The loops that take gradients with `torch.func`. To record shapes, torch's profiler refers to each
# input, and that keeps what a transform has wrapped alive until the trace ends.
_transforming: weakref.WeakSet[Watch] = weakref.WeakSet()
_NO_SHAPES = (
    "Shapes and FLOPs are not recorded, because under torch.func that would keep every step's "
    "tensors alive."
)


@dataclass
class Capture:
    """A trace as the profiler exported it, with all that is needed to store it.

    `warm` says that it holds steps from after the warm-up.
    """

    exported: Path
    cut: Cut
    discovered: Discovered
    device: torch.device
    resident: list[Resident]
    held_on_gpu: int | None
    events_a_step: float
    has_memory: bool
    warm: bool
    loading: list[Loading]
    warnings: list[str]

    @property
    def steps(self) -> int:
        return 0 if self.cut.first_step is None else len(self.cut.boundaries) - 1

    @property
    def span(self) -> tuple[int, int] | None:
        """The numbers of the first and the last step."""
        first = self.cut.first_step
        return None if first is None else (first, first + self.steps - 1)

    def discard(self) -> None:
        shutil.rmtree(self.exported.parent, ignore_errors=True)


@dataclass
class _Holdings:
    """What was in memory at one boundary."""

    boundary: int
    resident: list[Resident]
    blocks: CpuBlocks
    on_gpu: int | None


class Tracer:
    """One session. It starts ahead of the steps to keep, since the first after a start are slow.

    `boundaries` lie between consecutive steps, the first of which is `first_step`.
    """

    def __init__(
        self, watch: Watch, step: int, all_threads: bool = False, accelerator: str | None = None
    ) -> None:
        self._watch, self._has_shapes = watch, watch not in _transforming
        self.session = Session(accelerator or profiled_accelerator(), all_threads, self._has_shapes)
        self._finder = ModuleFinder()
        self._following = ExitStack()
        self._following.enter_context(self._finder.following(watch))
        self._source = source = SourceNotes.current()
        self._lines = LineFollowing(watch, source.own, source.follows_lines)
        self._following.callback(self._lines.stop)
        self._kernels = KernelMarks(
            self._lines, self._finder.mark_of, watch.open_mark, source.compiler.break_lines.get
        )
        if source.follows_lines:
            self._kernels.start()
            self._following.callback(self._kernels.stop)
            self._following.enter_context(source.loaders.sampling(watch))
        self._holdings: _Holdings | None = None
        self._all_boundaries = 0
        self._earlier: tuple[list[int], int] = [], step
        self.boundaries: list[int] = []
        self.first_step = step
        self.boundary()

    @property
    def steps(self) -> int:
        return len(self.boundaries) - 1

    @property
    def is_warm(self) -> bool:
        return self._holdings is not None

    @property
    def must_restart(self) -> bool:
        return self._has_shapes and self._finder.saw_transform

    def boundary(self, meanwhile: Callable[[], None] | None = None) -> None:
        with self.session.boundary() as number:
            self._lines.at_boundary()
            if meanwhile:
                meanwhile()
            self.boundaries.append(number)
            self._all_boundaries += 1

    def count_from(self, step: int) -> None:
        """Forget the steps so far. `step` begins now."""
        self._holdings, self.boundaries, self.first_step = None, [], step
        self._lines.forget()
        self.boundary()

    def merge_steps(self) -> None:
        """All from the first boundary until now was one step."""
        self._holdings = None
        del self.boundaries[1:]
        self.boundary()

    def make_do(self, drop_first: bool) -> None:
        """The loop has been cut short. If no kept step has ended, keep those before instead."""
        if self.is_warm and self.steps < 1:
            self._holdings = None
            self.boundaries, self.first_step = self._earlier
        if drop_first and not self.is_warm and self.first_step == 0 and self.steps > 1:
            self._earlier = self.boundaries[:2], 0
            self.boundaries, self.first_step = self.boundaries[1:], 1

    def begin_kept_steps(self, step: int, known: Discovered | None = None) -> Discovered:
        """Forget the steps so far, and note what is in memory. Call `boundary` next.

        Given what an earlier call returned, it looks only at the model's own tensors.
        """
        self._lines.pause()
        discovered = known or self._finder.conclude()
        self._holdings = self._look(discovered, self._holdings if known else None)
        self._earlier = self.boundaries, self.first_step
        self.boundaries, self.first_step = [], step
        return discovered

    def _look(self, discovered: Discovered, earlier: _Holdings | None = None) -> _Holdings:
        with self.session.boundary() as number:
            device = main_device(list(discovered.parameters().values()))
            on_gpu = torch.cuda.memory_allocated(device) if device.type == "cuda" else None
            if earlier:
                return _Holdings(earlier.boundary, resident(discovered), earlier.blocks, on_gpu)
            return _Holdings(number, resident(discovered), CpuBlocks(), on_gpu)

    def finish(self, as_region: bool = False) -> Capture | None:
        """Stop, and keep the steps since `begin_kept_steps`, or else all the whole ones."""
        if self.steps < 1:
            self.abandon()
            return None
        self._lines.stop()
        discovered = self._finder.conclude()
        holdings = self._holdings or self._look(discovered)
        holdings.blocks.stop_following()
        self._following.close()
        held = holdings.resident
        blocks = holdings.blocks.sizes | {b.address: b.bytes for b in held if b.device == "cpu"}
        if not self.is_warm:  # Gradients and optimizer state may have moved since the steps began.
            held = [block for block in held if block.role in ("parameters", "buffers")]
        exported = scratch_folder() / "trace.json"
        try:
            events = self.session.stop(exported)
            first_step = None if as_region else self.first_step
            names = self._finder.names(discovered)
            earlier = [n for n in self._earlier[0][:-1] if n < self.boundaries[0]]
            previous = max(earlier, default=None)
            seen_at, lines = holdings.boundary, self._lines.notes(self._source.main)
            return Capture(
                exported=exported,
                cut=Cut(self.boundaries, first_step, names, blocks, seen_at, previous, lines),
                discovered=discovered,
                device=main_device(list(discovered.parameters().values())),
                resident=held,
                held_on_gpu=holdings.on_gpu if self.is_warm else None,
                events_a_step=events / max(self._all_boundaries - 1 - self.is_warm, 1),
                has_memory=not self.session.all_threads,
                warm=self.is_warm,
                loading=self._source.loading(),
                warnings=self._warnings(discovered),
            )
        except BaseException:
            shutil.rmtree(exported.parent, ignore_errors=True)
            raise

    def _warnings(self, discovered: Discovered) -> list[str]:
        said = self._lines.warnings + self._source.warnings
        if discovered.compiled and self._source.follows_lines and self._kernels.missed_any:
            said.append(opaque_warning())
        if not self._has_shapes:
            said.append(_NO_SHAPES)
        return said

    def abandon(self) -> None:
        if self._finder.saw_transform:
            _transforming.add(self._watch)
        self._holdings = None
        self._following.close()
        if self.session.is_ours:
            self.session.stop()

    def disown(self) -> None:
        self._holdings = None
        self._following.close()
        self.session.disown()
