"""What a remedy is, and the script as a remedy sees it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tracekit.remedies.arguments import Argument, flag_default, way_of
from tracekit.remedies.edits import Edit
from tracekit.remedies.source import NotApplicable, Source
from tracekit.remedies.survey import Made, Model, Survey, Trainer


@dataclass(frozen=True)
class Script:
    """`sources` has each of the user's files that the run loaded."""

    survey: Survey
    sources: Mapping[str, Source]

    def pass_to(
        self, made: Made, values: Mapping[str, str], positional: Sequence[str] = ()
    ) -> list[Edit]:
        """Give arguments to an object where the script chooses them: in the call that makes it, in
        that of a helper which hands them on, or as a flag's default."""
        if made.site:
            edits: list[Edit] = []
            for name, value in values.items():
                argument = self.way_of(made, name, positional)[-1]
                if flag := flag_default(argument, self.sources, self.survey.arguments):
                    edits += flag[0].set_arguments(flag[1], {"default": value})
                else:
                    edits += argument.set_to(value)
            return edits
        if isinstance(made, Trainer) and (held := made.held):
            arguments = ", ".join(f"{name}={value}" for name, value in values.items())
            change = f"{held.expression} = dataclasses.replace({held.expression}, {arguments})"
            return [self.sources[held.site.file].before_loop(held.site.line, [change])]
        raise NotApplicable(f"the {made.name} is made inside a library")

    def way_of(self, made: Made, name: str, positional: Sequence[str]) -> list[Argument]:
        """For an object that has a site."""
        assert made.site
        source = self.sources[made.site.file]
        call = source.call_at(made.site, made.name)
        return way_of(Argument(source, call, name, positional, made.callers), self.sources)

    def on_models(self, statement: Callable[[Model], str | None]) -> list[Edit]:
        """A statement for each model, before its loop. `{0}` in it stands for the model."""
        edits: list[Edit] = []
        for model in self.survey.models:
            if (text := statement(model)) and (variable := model.variable):
                source, name = self.sources[variable.site.file], variable.expression
                edits.append(source.before_loop(variable.site.line, [text.format(name)], name))
        if not edits:
            raise NotApplicable("no variable of the script holds such a model")
        return edits

    def before_loop(self, *statements: str) -> list[Edit]:
        """As late as can be, so that it overrides what the script sets for itself."""
        stack = self.survey.stack
        in_loops = [site for site in stack if self.sources[site.file].loops_at(site.line)]
        held = [model.variable.site for model in self.survey.models if model.variable]
        for site in (*held, *in_loops, *stack):
            return [self.sources[site.file].before_loop(site.line, statements)]
        raise NotApplicable("the loop is not in the script's own files")


class Proposal(NamedTuple):
    """One way to apply a remedy, which `label` tells from its others.

    One that `goes_further` is tried if the one before was kept.
    """

    edits: list[Edit]
    goes_further: bool = False
    label: str = ""


Propose = Callable[[Script], Iterable[Proposal]]


@dataclass(frozen=True, kw_only=True)
class Remedy:
    """`propose` raises `NotApplicable`, or gives the edits to try.

    `advice` is the code that findings quote, and `change` the name by which `predict` knows its
    effect. One that `redraws` may draw other random numbers, from the same distributions. One that
    is kept takes the place of the remedy that it `replaces`.
    """

    id: str
    advice: str
    propose: Propose
    change: str | None = None
    redraws: bool = False
    compiles: bool = False
    lowers_precision: bool = False
    replaces: str | None = None


REMEDIES: dict[str, Remedy] = {}


def remedy(id: str, advice: str, **traits: Any) -> Callable[[Propose], Remedy]:
    def register(propose: Propose) -> Remedy:
        REMEDIES[id] = Remedy(id=id, advice=advice, propose=propose, **traits)
        return REMEDIES[id]

    return register


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise NotApplicable(otherwise)
