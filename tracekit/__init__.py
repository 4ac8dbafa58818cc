"""Record PyTorch models under the profiler, and summarize any trace."""

from tracekit.scenario import phase as phase
from tracekit.scenario import scenario as scenario
from tracekit.scenario import skip as skip
