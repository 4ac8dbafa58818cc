"""Which case on one side corresponds to which on the other."""

import json
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any


@dataclass(frozen=True)
class Identity:
    """A bare trace has no script or scenario, and its file's name as `name`."""

    name: str
    script: str | None
    scenario: str | None
    params: dict[str, Any]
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

    @property
    def is_named_by_its_file(self) -> bool:
        """True of bare traces and unmodified scripts, whose names say nothing of what they do."""
        return not self.params and self.scenario in (None, PurePath(self.script or "").stem)


def _case(identity: Identity) -> Hashable:
    params = json.dumps(identity.params, sort_keys=True)
    return identity.scenario or identity.name, params, identity.rank


def _case_of_script(identity: Identity) -> Hashable:
    return identity.script, _case(identity)


def match(
    before: Sequence[Identity], after: Sequence[Identity], chosen: bool = False
) -> list[tuple[int, int]]:
    """Pairs of positions, in the order of `after`. Nothing ambiguous is paired.

    Sides of one case each are paired whatever their names, if the user has `chosen` them.
    """
    keys: list[Callable[[Identity], Hashable]] = [_case_of_script, _case]
    if _is_one_case(before) and _is_one_case(after):
        nameless = before[0].is_named_by_its_file and after[0].is_named_by_its_file
        if chosen or nameless or not (before[0].script and after[0].script):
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


def _is_one_case(side: Sequence[Identity]) -> bool:
    """One trace, or the ranks of one job."""
    ranks = {identity.rank for identity in side} - {None}
    cases = {(identity.scenario, repr(identity.params)) for identity in side}
    return len(side) == 1 or (len(ranks) == len(side) and len(cases) == 1)
