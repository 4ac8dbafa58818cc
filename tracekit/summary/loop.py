"""Which loop a recording measured."""

from msgspec import structs

from tracekit.store.case import Loop


class MeasuredLoop(Loop, kw_only=True):
    """`description` says the same in a sentence or two."""

    description: str


def measured_loop(loop: Loop | None) -> MeasuredLoop | None:
    if loop is None:
        return None
    return MeasuredLoop(**structs.asdict(loop), description=_description(loop))


def _description(loop: Loop) -> str:
    step = {
        "scenario": "is one call of the scenario's step",
        "optimizer": f"ends with each update by {loop.name or 'the optimizer'}",
        "backward": "ends with each backward pass",
        "model": f"is one call of {loop.name or 'the model'}",
        "user": "ends with each call of step() on the recording",
    }[loop.kind]
    if loop.optimizers:
        step = f"ends when the last of {loop.optimizers} optimizers ({loop.name}) has updated"
    spans = {"Traced": loop.traced, "Timed": loop.timed}
    which = [f"{verb}: {_steps(*span)}." for verb, span in spans.items() if span]
    sentence = " ".join([f"A step {step}.", *which])
    if loop.may_train:
        return f"{sentence} The script was stopped there, so training may come later in it."
    return sentence


def _steps(first: int, last: int) -> str:
    return f"step {first}" if first == last else f"steps {first}-{last}"
