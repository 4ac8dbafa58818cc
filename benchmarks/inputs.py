"""Makes the benchmarks' inputs in a scratch folder, each once."""

import json
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from enlarge import enlarge, unpacked

MILLION = 1_000_000


class Inputs:
    """Each input lies in a folder of its own, as HTA wants. `traces` holds the real traces."""

    def __init__(self, traces: Path, scratch: Path) -> None:
        self.traces, self.scratch = traces, scratch
        self.small = traces / "mi250_minitoy_train_ROCm6_2_kineto.json.gz"

    def _made(self, name: str, make: Callable[[Path], object]) -> Path:
        path = self.scratch / name.replace(".", "-") / name
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            make(path)
        return path

    def gpu(self, megabytes: int = 200, suffix: str = ".json") -> Path:
        source = self.traces / "nccl_data.json.gz"
        return self._made(f"gpu{megabytes}{suffix}", lambda path: enlarge(source, path, megabytes))

    def damaged(self) -> Path:
        """The 2 GB trace with one quote too many, halfway through."""

        def make(path: Path) -> None:
            shutil.copyfile(self.gpu(2000), path)
            with path.open("r+b") as file:
                middle = file.seek(path.stat().st_size // 2)
                file.seek(middle + file.read(1 << 22).index(b"aten::") + 2)
                file.write(b'"')

        return self._made("damaged.json", make)

    def stacks(self) -> Path:
        source = self.traces / "resnet_act_checkpoint.json.gz"
        return self._made("stacks.json", lambda path: enlarge(source, path, 200))

    def cpu(self) -> Path:
        return self._made("cpu.json", _record_on_the_cpu)

    def ranks(self, count: int) -> Path:
        """The real two ranks, over and over under other numbers."""

        def make(folder: Path) -> None:
            folder.mkdir()
            texts = [unpacked(self.traces / f"sampled_rank-{rank}.json.gz") for rank in (0, 1)]
            for rank in range(count):
                text = re.sub(rb'"rank": \d+', b'"rank": %d' % rank, texts[rank % 2], count=1)
                text = re.sub(rb'"world_size": \d+', b'"world_size": %d' % count, text, count=1)
                (folder / f"rank{rank}.json").write_bytes(text)

        return self._made(f"ranks{count}", make)

    def many_files(self) -> Path:
        def make(folder: Path) -> None:
            folder.mkdir()
            for index in range(1000):
                (folder / f"{index}.json.gz").write_bytes(self.small.read_bytes())

        return self._made("files", make)

    def deep(self) -> Path:
        depth = 200_000
        spans = (_span(f"level{i % 7}", i, 2 * (depth - i)) for i in range(depth))
        return self._made("deep.json", lambda path: _write(path, spans))

    def names(self) -> Path:
        spans = (_span(f"custom::operator_{i}", 10 * i, 1 + i % 9) for i in range(MILLION))
        return self._made("names.json", lambda path: _write(path, spans))

    def allocations(self) -> Path:
        return self._made("allocations.json", lambda path: _write(path, _allocations()))


def _span(name: str, start: int, duration: int) -> dict[str, object]:
    return {
        "ph": "X",
        "cat": "cpu_op",
        "name": name,
        "pid": 1,
        "tid": 1,
        "ts": start,
        "dur": duration,
    }


def _allocations() -> Iterator[dict[str, object]]:
    total = 0
    for index in range(MILLION):
        if index % 10 == 0:
            yield _span("aten::empty", index, 9)
        block = min(index, MILLION - 1 - index)
        size = 512 * (1 + block % 100) * (1 if index < MILLION // 2 else -1)
        total += size
        args = {
            "Bytes": size,
            "Addr": 65536 * (block + 1),
            "Total Allocated": total,
            "Device Type": 1,
        }
        yield {"ph": "i", "name": "[memory]", "pid": 1, "tid": 1, "ts": index, "args": args}


def _write(path: Path, events: Iterable[dict[str, object]]) -> None:
    path.write_text('{"traceEvents": [' + ",\n".join(map(json.dumps, events)) + "]}")


def _record_on_the_cpu(path: Path) -> None:
    import torch
    from torch.profiler import profile, schedule

    layer = torch.nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
    model, x = torch.nn.TransformerEncoder(layer, 4), torch.randn(4, 16, 32)
    optimizer = torch.optim.Adam(model.parameters())
    plan = schedule(wait=0, warmup=1, active=5, repeat=1)
    with profile(schedule=plan, profile_memory=True, record_shapes=True) as profiler:
        for _ in range(6):
            optimizer.zero_grad()
            model(x).sum().backward()
            optimizer.step()
            profiler.step()
    short = path.with_suffix(".short")
    profiler.export_chrome_trace(str(short))
    enlarge(short, path, 200)
    short.unlink()
