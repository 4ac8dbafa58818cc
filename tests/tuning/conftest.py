import pytest

from tracekit.experiment.tuning import trials
from tracekit.record.workers import Workers


class Lasting(Workers):
    """Loads each script's opening imports on top of those that it has."""

    def for_script(self, preload, directory):
        self.opening = preload
        return self if preload else Workers(None, directory)

    def run(self, job, **callbacks):
        job.ahead, self.opening = [*self.opening, *job.ahead], []
        return super().run(job, **callbacks)

    def close(self):
        """The next test has it."""


@pytest.fixture(scope="module")
def project_folder(tmp_path_factory):
    """A module's runs all fork from one process, since its imports cost more than its trials."""
    path = tmp_path_factory.mktemp("project")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(path)
        shared = Lasting([], None)
        patch.setattr(trials, "Workers", shared.for_script)
        yield path
        Workers.close(shared)
