"""Peak rates of common GPUs, as their makers publish them: dense, without sparsity."""

import re

from msgspec import Struct

from tracekit.errors import UsageError

# TFLOP/s in float32, TF32, 16-bit and 8-bit floats, then memory GB/s. The first match wins.
_PEAKS: dict[str, tuple[float | None, ...]] = {
    r"V100.*PCIE": (14, None, 112, None, 900),
    r"V100(?!S)": (15.7, None, 125, None, 900),
    r"T4\b": (8.1, None, 65, None, 300),
    r"A10\b": (31.2, 62.5, 125, None, 600),
    r"A100.*80GB.*PCIe": (19.5, 156, 312, None, 1935),
    r"A100.*(80GB|PG509-210)": (19.5, 156, 312, None, 2039),
    r"A100\b": (19.5, 156, 312, None, 1555),
    r"L4\b": (30.3, 60, 121, 242, 300),
    r"L40S": (91.6, 183, 362, 733, 864),
    r"H100.*PCIe": (51, 378, 756, 1513, 2000),
    r"H100(?!.*NVL)": (67, 494.5, 989.5, 1979, 3350),
    r"H200(?!.*NVL)": (67, 494.5, 989.5, 1979, 4800),
    r"B200": (75, 1100, 2250, 4500, 7700),
    r"MI300X": (163.4, 653.7, 1307.4, 2614.9, 5300),
}


class Peaks(Struct, frozen=True):
    """A user's own figures, which replace the table's."""

    tflops: float | None = None
    gbps: float | None = None

    def __post_init__(self) -> None:
        if not all(value is None or value > 0 for value in (self.tflops, self.gbps)):
            raise UsageError("A device's peak TFLOP/s and GB/s must be above 0.")

    def rates(self, gpu: str, dtype: str, tensor_cores: bool) -> tuple[float | None, float | None]:
        """The most FLOP/s for this type, and the most bytes/s."""
        known = (
            row for name, row in _PEAKS.items() if re.search(rf"^(?!.*MIG).*\b{name}", gpu, re.I)
        )
        float32, tf32, half, eighth, gbps = next(known, (None,) * 5)
        by_type = {
            "float": tf32 if tensor_cores else float32,
            "c10::Half": half,
            "c10::BFloat16": half,
        }
        tflops = self.tflops or (eighth if "Float8" in dtype else by_type.get(dtype))
        gbps = self.gbps or gbps
        return tflops and tflops * 1e12, gbps and gbps * 1e9
