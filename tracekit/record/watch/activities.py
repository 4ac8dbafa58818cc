"""What a loop can be seen to do, and who hears of it."""

import enum
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from tracekit.record.internals import CompiledCall


class Activity(enum.Enum):
    """Each comes with its source: the model, the optimizer, the loader or the phase's name."""

    MODEL = enum.auto()  # An outermost call of a module with parameters, or of compiled code.
    BACKWARD = enum.auto()
    UPDATE = enum.auto()  # `Optimizer.step`
    SCALED_UPDATE = enum.auto()  # `GradScaler.step`, which may skip the update
    CLEARING = enum.auto()  # `Optimizer.zero_grad`
    BATCH = enum.auto()  # Waiting for a loader's next batch
    EPOCH = enum.auto()  # Starting a pass over a loader
    PHASE = enum.auto()  # `tracekit.phase`


Arguments = tuple[tuple[Any, ...], dict[str, Any]]
NO_ARGUMENTS: Arguments = ((), {})


class Listener:
    """Override what is of interest. Activities nest, and are told on the thread that does them."""

    def began(self, activity: Activity, source: Any, arguments: Arguments) -> None: ...

    def ended(self, activity: Activity, source: Any, result: Any) -> None: ...

    def raised(self, activity: Activity, source: Any, error: BaseException) -> None:
        """Comes in place of `ended`. Torch does not say when an optimizer raises."""

    def compiled_code_began(self, call: CompiledCall) -> None:
        """Of the outermost call on this thread."""

    def compiled_code_ended(self) -> None: ...


class Shortcut(ABC):
    """Hears of a plain step in the listeners' stead, at a fraction of the cost.

    They still hear of failures, epochs, and calls that are unlike the loop's own, such as those
    without gradients in training.
    """

    # Given the loaders' method for the next batch and who hears of its errors, makes its stand-in.
    timed: Callable[[Callable[..., Any], Callable[[BaseException], None]], Callable[..., Any]]
    # Is offered the end of each step first, and says whether that has settled it.
    puts_off: Callable[[], bool]
    # Hears of the leading model's arguments, if they are wanted.
    leader_called: Callable[[Arguments], None] | None = None

    @abstractmethod
    def updated(self, optimizer: Any, number: int) -> None:
        """Any optimizer's `step` has done its work, even inside another's. All are numbered."""

    @abstractmethod
    def led(self) -> None:
        """The leader has done its work, and so a step has ended."""
