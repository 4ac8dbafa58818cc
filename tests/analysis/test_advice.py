"""Advice on a loader's workers goes by the machine that the recording was made on."""

import pytest

from tracekit.analysis.findings.advice import loading_advice
from tracekit.store.case import Environment


@pytest.mark.parametrize(
    ("workers", "cores", "said"),
    [
        (0, 2, "num_workers=2,"),
        (0, 64, "num_workers=4,"),
        (0, None, "num_workers=4,"),
        (4, 2, "Make each sample cheaper. More than 4 workers on 2 cores"),
        (4, 16, "Raise num_workers from 4,"),
        (None, 2, "Raise num_workers,"),
    ],
)
def test_workers_are_advised_by_the_cores(workers, cores, said):
    machine = Environment(torch="", python="", platform="", cpu="", threads=1, cores=cores)
    assert said in loading_advice(workers, machine)


@pytest.mark.parametrize(("gpu", "threads", "said"), [(None, 4, 1), (None, 2, 0), ("A100", 4, 0)])
def test_workers_need_cores_that_torch_does_not_compute_on(gpu, threads, said):
    machine = Environment(
        torch="", python="", platform="", cpu="", threads=threads, cores=4, gpu=gpu
    )
    assert loading_advice(0, machine).count("set_num_threads") == said
