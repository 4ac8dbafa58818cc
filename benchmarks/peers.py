"""What each peer does in the benchmarks: the least that gives its operator or kernel table.

    python benchmarks/peers.py hta|tb PATH

HTA takes a folder. Run this with a Python that has HolisticTraceAnalysis and torch-tb-profiler.
"""

import sys
import tempfile
from pathlib import Path


def hta(folder: Path) -> None:
    from hta.trace_analysis import TraceAnalysis

    analysis = TraceAnalysis(trace_dir=str(folder))
    if any((trace["stream"] > 0).any() for trace in analysis.t.traces.values()):
        analysis.get_gpu_kernel_breakdown(visualize=False)


def tb(path: Path) -> None:
    from torch_tb_profiler.profiler.data import RunProfileData

    with tempfile.TemporaryDirectory() as cache:
        RunProfileData.parse("worker", 0, str(path), cache)


if __name__ == "__main__":
    {"hta": hta, "tb": tb}[sys.argv[1]](Path(sys.argv[2]))
