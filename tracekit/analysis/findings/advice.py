"""Findings quote the remedies that `tune` tries, which are loaded only once a rule has fired."""

from tracekit.store.case import Environment
from tracekit.wording import counted


def advice(remedy: str) -> str:
    from tracekit.remedies import REMEDIES

    return REMEDIES[remedy].advice


def loading_advice(workers: int | None, environment: Environment | None) -> str:
    """`workers` is None if there are some, but it is not known how many."""
    from tracekit.remedies.loading import with_workers_as_code

    cores = environment.cores if environment else None
    if workers == 0:
        remedy = f"Load in the background: {with_workers_as_code(cores)}"
        if environment and cores and not environment.gpu and environment.threads >= cores > 1:
            return f"{remedy}, and leave the workers cores with torch.set_num_threads."
        return f"{remedy}."
    if workers and cores and workers >= cores:
        return (
            f"Make each sample cheaper. More than {counted(workers, 'worker')} on "
            f"{counted(cores, 'core')} help only if they wait for a disk or a network."
        )
    return f"Raise num_workers{f' from {workers}' if workers else ''}, or make each sample cheaper."
