"""`tracekit.predict`."""

from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from tracekit.analysis.replay.scaling import Scale, Side
from tracekit.report import blocks
from tracekit.report import prediction as text
from tracekit.store.names import Location
from tracekit.summary import prediction
from tracekit.summary.scales import Factor


class Predicted(prediction.Prediction, kw_only=True):
    """Its attributes are the keys of `predict --format json`."""

    def to_dict(self) -> dict[str, Any]:
        plain: dict[str, Any] = msgspec.to_builtins(self)
        return plain

    def __repr__(self) -> str:
        return blocks.as_text(text.warnings(self) + text.report(self))

    def _repr_html_(self) -> str:
        return blocks.as_html(text.warnings(self) + text.report(self))


def predict(
    *paths: Location,
    lines: Mapping[str, float] | None = None,
    modules: Mapping[str, float] | None = None,
    scale: Mapping[str, float] | None = None,
    scale_host: Mapping[str, float] | None = None,
    scale_device: Mapping[str, float] | None = None,
    changes: str | Iterable[str] = (),
    ranks: Iterable[int] | None = None,
    keep_overhead: bool = False,
) -> Predicted:
    """Replay a trace, or the ranks of a job, with changes.

    `lines` maps places such as "train.py:25" to the factors that multiply their time, backward work
    included, and `modules` does so for paths or classes. `scale` does so for the events that
    regular expressions match. `changes` are names such as "no-data-loading".
    """
    sides: dict[Side, Mapping[str, float] | None]
    sides = {"both": scale, "host": scale_host, "device": scale_device}
    request = prediction.Request(
        scales=tuple(
            Scale(pattern, float(factor), side)
            for side, factors in sides.items()
            for pattern, factor in (factors or {}).items()
        ),
        lines=tuple(Factor(name, float(factor)) for name, factor in (lines or {}).items()),
        modules=tuple(Factor(name, float(factor)) for name, factor in (modules or {}).items()),
        changes=(changes,) if isinstance(changes, str) else tuple(changes),
        ranks=None if ranks is None else frozenset(ranks),
        keep_overhead=keep_overhead,
    )
    return Predicted(**msgspec.structs.asdict(prediction.predict(paths, request)))
