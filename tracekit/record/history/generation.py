"""Recognises a loop that generates tokens by the shapes of its inputs, and times its two stages."""

import re
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from statistics import median
from time import perf_counter_ns
from typing import Any, NamedTuple

from torch import Tensor, nn

from tracekit.record import internals
from tracekit.record.history.pacing import Chore
from tracekit.record.model.modules import storages
from tracekit.record.watch.activities import Activity, Arguments, Listener
from tracekit.store.history import Generation

_TOKEN_ARGUMENTS = ("input_ids", "decoder_input_ids", "inputs_embeds")
_CACHE_NAME = re.compile(r"cache|past|(^|_)kv($|_)", re.IGNORECASE)
_NOT_A_CACHE = re.compile(r"mask|cos|sin|rope|rotary|freq|embeds|position", re.IGNORECASE)
_DEEPEST = 5  # transformers' is cache.self_attention_cache.layers[0].keys
# Batches that are sorted by length may grow by a token once or twice, by chance.
_DECODE_STEPS_TO_BE_SURE = 3
_MOST_SAMPLES = 512
_SHARE_FOR_THE_CACHE = 0.002


class _Tokens(NamedTuple):
    batch: int
    length: int
    are_ids: bool


class _Stage:
    def __init__(self) -> None:
        self.steps, self.total_us = 0, 0.0
        self.plain: deque[float] = deque(maxlen=_MOST_SAMPLES)
        self._profiled: deque[float] = deque(maxlen=_MOST_SAMPLES)

    def add(self, us: float, profiled: bool) -> None:
        self.steps += 1
        self.total_us += us
        (self._profiled if profiled else self.plain).append(us)

    @property
    def median_us(self) -> float:
        return median(self.plain or self._profiled)


class Generating(Listener):
    """A step decodes if it is given one token after a prompt, or one more than the step before.

    A token's time runs from one step's first call to the next one's. That holds the sampling,
    and with it the wait for a GPU.
    """

    def __init__(self, now_ns: Callable[[], int], is_profiled: Callable[[], bool]) -> None:
        self.is_sure = self.is_decoding = False
        self.awaits_step = True
        self._now_ns, self._is_profiled = now_ns, is_profiled
        self._prefill, self._decode = _Stage(), _Stage()
        self._unproven: list[tuple[_Stage, float, bool]] = []
        self._last: _Tokens | None = None
        self._prompt = self._longest_prompt = _Tokens(0, 0, False)
        self._began_ns, self._was_profiled = 0, False
        self._decoded = self._decode_steps = 0
        self._cache = _Cache()

    @property
    def is_possible(self) -> bool:
        """Whether the latest step was given what could be tokens."""
        return self._last is not None

    @property
    def holds_prefill(self) -> bool:
        """The first decode step does too, since it waits for a GPU to finish the prefill."""
        return self.is_sure and not (self.is_decoding and self._decoded > 1)

    def began(self, activity: Activity, source: Any, arguments: Arguments) -> None:
        if not self.awaits_step or activity is not Activity.MODEL:
            return
        self.awaits_step = False
        tokens, last, now = _tokens_in(arguments), self._last, self._now_ns()
        self._last, was_decoding = tokens, self.is_decoding
        self.is_decoding = bool(tokens and last and self._continues(last, tokens))
        if self.is_decoding and last and tokens:
            if not was_decoding:
                self._prompt, self._decoded, self._unproven = last, 0, []
            self._decoded += 1
            length = self._prompt.length + self._decoded
            self._cache.look(source, arguments, tokens.batch, length, not was_decoding)
            stage = self._decode if was_decoding else self._prefill
            self._unproven.append((stage, (now - self._began_ns) / 1000, self._was_profiled))
            if self._decoded >= _DECODE_STEPS_TO_BE_SURE or (self.is_sure and last.are_ids):
                self._accept()
        self._began_ns, self._was_profiled = self._now_ns(), self._is_profiled()

    def _continues(self, last: _Tokens, tokens: _Tokens) -> bool:
        if tokens.length == 1:  # Beams multiply the batch, and finished sequences leave it.
            return last.length > 1 or self.is_decoding or (tokens.are_ids and not self._decoded)
        if not tokens.are_ids or tokens.batch != last.batch:
            return False
        # With no cache the whole text goes in again, until it is cropped to the context's size.
        is_cropped = self.is_decoding and self._decoded >= _DECODE_STEPS_TO_BE_SURE
        return tokens.length == last.length + 1 or (is_cropped and tokens.length == last.length)

    def _accept(self) -> None:
        # Without a prompt, only a growing cache tells generation from a model of single ids.
        if self._prompt.length > 1 or self._cache.growth:
            self.is_sure = True
            self._longest_prompt = max(self._longest_prompt, self._prompt, key=lambda p: p.length)
            for stage, us, profiled in self._unproven:
                stage.add(us, profiled)
            self._decode_steps += len(self._unproven)
        else:
            self.is_decoding = False
        self._unproven = []

    def read(self) -> Generation | None:
        if not self.is_sure:
            return None
        token_us = self._decode.median_us
        return Generation(
            prompts=self._prefill.steps,
            batch=self._longest_prompt.batch,
            prompt_tokens=self._longest_prompt.length,
            decode_steps=self._decode_steps,
            prefill_us=self._prefill.total_us,
            # No call follows a sequence's last step to say when it ended.
            decode_us=self._decode.total_us + (self._decode_steps - self._decode.steps) * token_us,
            first_token_us=self._prefill.median_us,
            first_token_profiled=not self._prefill.plain,
            token_us=token_us,
            cache_bytes=self._cache.most_bytes,
            cache_bytes_a_token=self._cache.growth,
        )


def _tokens_in(arguments: Arguments) -> _Tokens | None:
    args, kwargs = arguments
    for value in (*map(kwargs.get, _TOKEN_ARGUMENTS), *args[:1], *kwargs.values()):
        if isinstance(value, Tensor) and not value.is_nested:
            shape, are_ids = value.shape, not value.is_floating_point()
            if len(shape) == (2 if are_ids else 3):
                return _Tokens(shape[0], shape[1], are_ids)
            return None
    return None


class _Cache:
    """Measured as steps begin, as often as that can be afforded, and extended in between."""

    def __init__(self) -> None:
        self.most_bytes: int | None = None
        self.growth: int | None = None
        self._chore = Chore(_SHARE_FOR_THE_CACHE)
        self._looks = self._most_tokens = 0
        self._reading: tuple[int, int] | None = None
        self._growth_a_sequence = 0.0

    def look(
        self, model: object, arguments: Arguments, batch: int, length: int, first: bool
    ) -> None:
        """Each of `batch` sequences has `length` tokens so far. `first` follows their prefill."""
        if first:
            self._reading = None
        began = perf_counter_ns()
        may_be_largest = self._reading is None and batch * length > self._most_tokens
        if may_be_largest or self._looks < _DECODE_STEPS_TO_BE_SURE or began >= self._chore.due_ns:
            self._looks += 1
            self._read(_cache_bytes(model, arguments), batch, length)
            self._chore.done(began)
        self._most_tokens = max(self._most_tokens, batch * length)
        if self._reading and (size := self._reading[1]):
            grown = self._growth_a_sequence * batch * (length - self._reading[0] + 1)
            self.most_bytes = max(self.most_bytes or 0, size + round(grown))

    def _read(self, size: int, batch: int, length: int) -> None:
        if size and self._reading:
            growth = max((size - self._reading[1]) // (length - self._reading[0]), 0)
            self.growth, self._growth_a_sequence = (
                max(self.growth or 0, growth),
                growth / (batch or 1),
            )
        self._reading = length, size


def _cache_bytes(model: object, arguments: Arguments) -> int:
    """What is passed beside the tokens, or kept by the modules under a name such as `k_cache`."""
    args, kwargs = arguments
    holders = [*args[1:], *(v for name, v in kwargs.items() if not _NOT_A_CACHE.search(name))]
    for path, module in model.named_modules() if isinstance(model, nn.Module) else ():
        kept = vars(module) | dict(module.named_buffers(recurse=False))
        for name, value in kept.items():
            whole_name = f"{path.rpartition('.')[2]}.{name}"
            is_cache = _CACHE_NAME.search(whole_name) and not _NOT_A_CACHE.search(whole_name)
            if is_cache and not isinstance(value, nn.Module):
                holders.append(value)
    with internals.without_subclass_hooks():
        blocks = {s.data_ptr(): s.nbytes() for t in _states_in(holders, 0) for s in storages(t)}
    return sum(blocks.values())


def _states_in(value: object, depth: int) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        if value.ndim >= 3 and value.is_floating_point() and not isinstance(value, nn.Parameter):
            yield value
    elif depth <= _DEEPEST and not isinstance(value, nn.Module | type):
        if not isinstance(value, list | tuple):
            value = list((value if isinstance(value, Mapping) else _fields(value)).values())
        for inner in value:
            yield from _states_in(inner, depth + 1)


def _fields(value: object) -> Mapping[str, object]:
    return {} if callable(value) else getattr(value, "__dict__", {})
