import pytest
from torch.profiler import profile, schedule

from tests.build import summary_of


@pytest.fixture
def traced(tmp_path):
    """Profiles a few calls of `step` after a warm-up, and returns the profiler and the summary."""

    def run(step, steps=3, **options):
        with profile(schedule=schedule(wait=0, warmup=1, active=steps), **options) as profiler:
            for index in range(steps + 1):
                step()
                if index < steps:
                    profiler.step()
        path = tmp_path / "trace.json"
        profiler.export_chrome_trace(str(path))
        return profiler, summary_of(path, by_shape=True)

    return run
