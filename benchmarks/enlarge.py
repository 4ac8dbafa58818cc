"""Make a large trace by playing a real one many times over, in its own layout.

python benchmarks/enlarge.py SOURCE TARGET MEGABYTES
"""

import gzip
import re
import sys
from pathlib import Path

TIME = re.compile(rb'("ts": ?)(\d+)')
IDENTIFIER = re.compile(
    rb'("(?:correlation|[Ee]xternal id|id|Sequence number|wait_on_cuda_event_record_corr_id)": ?)'
    rb"(\d+)"
)
STEP = re.compile(rb"(ProfilerStep#)(\d+)")
LAST_EVENT = re.compile(rb'"ph":.*\}(?=\s*\]\s*[,}])', re.DOTALL)


def shifted(text: bytes, pattern: re.Pattern[bytes], copy: int) -> bytes:
    """Move every number that the pattern finds past those of the copies before."""
    parts = pattern.split(text)
    numbers = list(map(int, parts[2::3]))
    if numbers:
        stride = max(numbers) - min(numbers) + (100_000 if pattern is TIME else 1)
        parts[2::3] = [b"%d" % (number + copy * stride) for number in numbers]
    return b"".join(parts)


def unpacked(path: Path) -> bytes:
    return gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()


def enlarge(source: Path, target: Path, megabytes: float) -> None:
    text = unpacked(source)
    first = text.index(b"[", text.index(b'"traceEvents"')) + 1
    found = LAST_EVENT.search(text, first)
    assert found, f"{source} has no events"
    events = text[first : found.end()]
    with gzip.open(target, "wb", 6) if target.suffix == ".gz" else target.open("wb") as out:
        out.write(text[:first])
        for copy in range(max(1, round(megabytes * 1e6 / len(events)))):
            moved = events
            for pattern in (TIME, IDENTIFIER, STEP):
                moved = shifted(moved, pattern, copy)
            out.write(b"," + moved if copy else moved)
        out.write(text[found.end() :])


if __name__ == "__main__":
    enlarge(Path(sys.argv[1]), Path(sys.argv[2]), float(sys.argv[3]))
