"""The few fields of an event that are decoded; msgspec skips the rest without building it."""

import math
from contextlib import suppress
from decimal import Decimal
from functools import cache
from typing import Any, Union

import msgspec
from msgspec import Raw, Struct, defstruct, field

ABSENT = -1

_DETAIL_KEYS = (
    *("Input Dims", "Input dims", "Input type", "Concrete Inputs", "Input Strides"),
    *("bytes", "grid", "block", "est. achieved occupancy %"),
    *("registers per thread", "shared memory", "blocks per SM", "warps per SM"),
    *("kernel", "graph node id"),
    *("Collective name", "In msg nelems", "Out msg nelems", "dtype", "Group size"),
    *("Process Group Name", "Process Group Ranks"),
)
DETAIL_FIELDS = {key: f"detail{index}" for index, key in enumerate(_DETAIL_KEYS)}


class Args(Struct, gc=False, frozen=True):
    external_id: int = field(name="External id", default=0)
    correlation: int = 0
    sequence: int = field(name="Sequence number", default=ABSENT)
    forward_thread: int = field(name="Fwd thread id", default=0)
    old_external_id: int = field(name="external id", default=0)
    finished: bool = True
    wait_stream: int = field(name="wait_on_stream", default=ABSENT)
    wait_correlation: int = field(name="wait_on_cuda_event_record_corr_id", default=ABSENT)


class MemoryArgs(Args, frozen=True):
    index: int = field(name="Ev Idx", default=0)
    size: int = field(name="Bytes", default=0)
    address: int = field(name="Addr", default=0)
    allocated: int = field(name="Total Allocated", default=ABSENT)
    reserved: int = field(name="Total Reserved", default=ABSENT)
    device_type: int = field(name="Device Type", default=0)
    device_id: int = field(name="Device Id", default=0)


class Schema:
    """Decoders for one way of writing times, with or without details.

    Every field costs time, so spans get those of memory events only with `memory_spans`.
    """

    def __init__(self, time: type, details: bool, memory_spans: bool) -> None:
        args: Any = MemoryArgs if memory_spans else Args
        if details:
            raw = [
                (name, Raw, field(name=key, default=_NULL)) for key, name in DETAIL_FIELDS.items()
            ]
            args = defstruct("DetailedArgs", raw, bases=(args,))
        missing = Decimal("NaN") if time is Decimal else math.nan
        place: list[Any] = [
            ("cat", str, ""),
            ("name", str, ""),
            ("pid", int | str, 0),
            ("tid", int | str, 0),
            ("ts", time, missing),
        ]
        whole = [*place, ("dur", float, math.nan), ("args", args, args())]
        instant = [*place, ("args", MemoryArgs, MemoryArgs())]
        # Fields are found soonest in the order in which they are written.
        flow = [("id", int | str, 0), *place[2:], place[0]]
        self.time = time
        self.span = _event("X", whole)
        self.instants = (_event("i", instant), _event("I", instant))
        self.flow_start, self.flow_end = _event("s", flow), _event("f", flow)
        about = [(key, Any, None) for key in ("name", "pid", "tid", "args")]
        self.metadata = _event("M", [*place[:1], *about])
        unused = [_event(phase, place[:1]) for phase in "Ct"]
        used = self.span, *self.instants, self.flow_start, self.flow_end, self.metadata
        event: Any = Union[(*used, *unused)]
        self.decode = msgspec.json.Decoder(list[event]).decode
        self._decode_one = msgspec.json.Decoder(event, strict=False).decode

    def decode_leniently(self, piece: bytes) -> tuple[list[Any], int]:
        """The events that can be used despite values of odd types, and how many cannot."""
        written = msgspec.json.decode(piece, type=list[Raw])
        events = []
        for text in written:
            try:
                events.append(self._decode_one(text))
            except msgspec.ValidationError:
                with suppress(msgspec.ValidationError):
                    events.append(self._decode_one(self._without_odd_values(text)))
        return events, len(written) - len(events)

    def _without_odd_values(self, text: Raw) -> bytes:
        event: dict[str, Any] = _decode_object(text)
        with suppress(msgspec.ValidationError):
            args = _decode_object(event.pop("args", b"{}"))
            event["args"] = {k: v for k, v in args.items() if self._fits({"args": {k: v}})}
        event.pop("id", None)
        return msgspec.json.encode({k: v for k, v in event.items() if self._fits({k: v})})

    def _fits(self, values: dict[str, Any]) -> bool:
        try:
            for phase in "Xi":
                self._decode_one(msgspec.json.encode({"ph": phase, **values}))
        except msgspec.ValidationError:
            return False
        return True


_NULL = Raw(b"null")
_decode_object = msgspec.json.Decoder(dict[str, Raw]).decode


def _event(phase: str, fields: list[Any]) -> type[Struct]:
    return defstruct("Event", fields, tag_field="ph", tag=phase, gc=False)


schema = cache(Schema)
