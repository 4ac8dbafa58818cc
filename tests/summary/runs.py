"""Writes recorded runs by hand, with clock readings known by construction."""

import msgspec

from tests.build import training
from tracekit.store.case import Case, Environment, Outcome, Run, Timing

ENVIRONMENT = Environment(torch="2.14", python="3.11", platform="Linux", cpu="A CPU", threads=2)
MEDIANS = {(1, "slow"): 100, (1, "quick"): 50, (2, "slow"): 800, (2, "quick"): 100}


def write_run(folder, started="2027-01-01T00:00:00", outcomes=()):
    for position, ((size, variant), median) in enumerate(MEDIANS.items()):
        where = folder / f"{variant}-{size}"
        phases = {"forward": [10, 30], "backward": [50, 70], "optimizer": [5, 5]}
        timing = Timing(
            step_us=[median - 10, median, median + 10],
            phase_us=phases,
            profiled_step_us=[median * 1.5],
        )
        case = Case(
            script="demo",
            scenario="demo",
            params={"size": size, "variant": variant, "batch": 4},
            axes=["size", "variant"],
            baseline={"variant": "slow"},
            position=position,
            device="cuda",
            environment=ENVIRONMENT,
            timings=[timing],
        )
        training().write(where / "trace.json.gz")
        training().write(where / "worker.123.pt.trace.json.gz")
        (where / "case.json").write_bytes(msgspec.json.encode(case))
    run = Run(started=started, cases=[Outcome(**outcome) for outcome in outcomes])
    (folder / "run.json").write_bytes(msgspec.json.encode(run))
    return folder
