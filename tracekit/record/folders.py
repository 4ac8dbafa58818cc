"""Where a recording puts its files. The command itself uses this, so it loads no torch."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tracekit.errors import TracekitError
from tracekit.record.ranks import rank_and_size


def case_folder(run: Path, name: str) -> Path:
    """Where this process's files of a case go."""
    place = rank_and_size()
    return run / name / f"rank-{place[0]}" if place else run / name


def scratch_folder() -> Path:
    """A new folder outside the run, for what names this machine until it is rewritten."""
    try:
        return Path(tempfile.mkdtemp(prefix="tracekit-"))
    except OSError as error:
        raise TracekitError(f"No temporary folder can be made ({error}). Set TMPDIR.") from error


@contextmanager
def scratch_file(name: str) -> Iterator[Path]:
    folder = scratch_folder()
    try:
        yield folder / name
    finally:
        shutil.rmtree(folder, ignore_errors=True)
