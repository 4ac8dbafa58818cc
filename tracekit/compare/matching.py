"""Which case on one side corresponds to which on the other."""

import json
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Identity:
    """A bare trace has no script or scenario. It and an unmodified script are `named_by_file`,
    so their names say nothing of what they do."""

    name: str
    script: str | None
    scenario: str | None
    params: dict[str, Any]
    named_by_file: bool = False
    rank: int | None = None

    @property
    def label(self) -> str:
        return (
            self.name if self.rank is None or not self.script else f"{self.name} rank {self.rank}"
        )

    @property
    def in_full(self) -> str:
        """With the constants too, since they may be all that keeps two cases apart."""
        if not self.scenario:
            return self.name
        words = [self.scenario, *(f"{name}={value}" for name, value in self.params.items())]
        return " ".join(words) + ("" if self.rank is None else f" rank {self.rank}")


def _case(identity: Identity) -> Hashable:
    params = json.dumps(identity.params, sort_keys=True)
    return identity.scenario or identity.name, params, identity.rank


def _case_of_script(identity: Identity) -> Hashable:
    return identity.script, _case(identity)


def match(
    before: Sequence[Identity], after: Sequence[Identity], chosen: bool = False
) -> list[tuple[int, int]]:
    """Pairs of positions, in the order of `after`. Nothing ambiguous is paired.

    Sides of one case each are paired whatever their names and, if the user has `chosen` those
    very cases, whatever their parameters.
    """
    keys: list[Callable[[Identity], Hashable]] = [_case_of_script, _case]
    if _is_one_case(before) and _is_one_case(after):
        old, new = before[0], after[0]
        if chosen or old.named_by_file or new.named_by_file or old.params == new.params:
            if len(before) == len(after) == 1:
                return [(0, 0)]
            keys = [lambda identity: identity.rank]
    pairs: dict[int, int] = {}
    for key in keys:
        groups: dict[Hashable, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
        for side, identities, taken in ((0, before, set(pairs.values())), (1, after, set(pairs))):
            for position, identity in enumerate(identities):
                if position not in taken:
                    groups[key(identity)][side].append(position)
        pairs |= {new[0]: old[0] for old, new in groups.values() if len(old) == len(new) == 1}
    return [(pairs[position], position) for position in sorted(pairs)]


def is_presumed(before: Identity, after: Identity) -> bool:
    """Whether a pair is of two scenarios that nothing but being alone brought together."""
    return before.scenario != after.scenario and not (before.named_by_file or after.named_by_file)


def _is_one_case(side: Sequence[Identity]) -> bool:
    """One trace, or the ranks of one job."""
    ranks = {identity.rank for identity in side} - {None}
    cases = {(identity.scenario, repr(identity.params)) for identity in side}
    return len(side) == 1 or (len(ranks) == len(side) and len(cases) == 1)
