"""What a trial is asked, and what it reports. Each is a file in the trial's folder."""

from msgspec import Struct

from tracekit.remedies.survey import LoopKind, Site, Survey

REQUEST_FILE = "request.json"
REPORT_FILE = "report.json"
OUTPUT_FILE = "output.txt"
TRACE_FILE = "trace.json"
TRACED_STEPS = 2  # The second sees every block that it frees being made.

# For each quantity, such as "losses", the same elements in every run.
Results = dict[str, list[float]]


class Trial(Struct, kw_only=True):
    """Run `steps` steps, and go on until the later ones have taken `seconds`.

    `texts` stand in for files. Without a `loop`, the trial finds one and surveys the script, and
    may wait `patience` seconds for training to begin. With `samples`, it samples the results of
    those steps, and with `traces` it then traces some more. The last two vary the run within what
    is still the same training: `nudge` moves each weight by about that share of its value, and
    `redraw` seeds the random numbers anew at the model's first call.
    """

    steps: int
    seconds: float = 0.0
    texts: dict[str, str] = {}
    stdin: str | None = None
    loop: LoopKind | None = None
    patience: float = 0.0
    samples: bool = False
    traces: bool = False
    nudge: tuple[float, int] | None = None
    redraw: int | None = None


class Report(Struct, kw_only=True):
    """`step_us` begins with the second step, and has None for one that compiled.

    `queue` is how many batches the loader's `workers` prepare ahead. `held_bytes` are those of
    the CPU's tensors as the trace ends. `imports` are statements that later trials may run ahead.
    `starved` is the share of the steps' time for which the loop waited for a core.
    """

    steps: int = 0
    step_us: list[float | None] = []
    workers: int = 0
    queue: int = 0
    compile_us: float = 0.0
    starved: float = 0.0
    results: Results = {}
    survey: Survey | None = None
    imports: list[str] = []
    held_bytes: int | None = None
    device_peak_bytes: int | None = None
    device_reserved_bytes: int | None = None
    error: str | None = None
    error_site: Site | None = None
    out_of_memory: bool = False
