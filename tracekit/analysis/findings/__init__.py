"""What to fix. Each rule stays silent unless the remedy is predicted to save a fair share."""

from tracekit.analysis.findings import device, host, kernels, memory, optimizer
from tracekit.analysis.findings.evidence import Evidence, Finding

__all__ = ["Evidence", "Finding", "findings"]

_OF_THE_HOST = (
    host.data_loading,
    host.outside_operators,
    host.python_overhead,
    host.launch_bound,
    host.host_sync,
    optimizer.optimizer_heavy,
    host.recompilation,
    host.cold_start,
)
_OTHERS = (
    device.pageable_copy,
    device.exposed_communication,
    device.no_tensor_cores,
    device.gpus_take_turns,
    kernels.layout_transposes,
    kernels.misaligned_products,
    kernels.slow_attention,
    kernels.unfused_kernels,
    kernels.needless_checkpointing,
    memory.memory_growth,
    memory.fragmentation,
)


def findings(evidence: Evidence) -> list[Finding]:
    """The largest saving first."""
    found = [finding for rule in _OF_THE_HOST if (finding := rule(evidence))]
    rules = _OTHERS if found else (host.stalling_host, *_OTHERS)
    found += [finding for rule in rules if (finding := rule(evidence))]
    return sorted(found, key=lambda finding: -finding.share)
