"""What one run showed of a script: the objects of its loop, and where its source makes them."""

from typing import Literal

from msgspec import Struct

LoopKind = Literal["scenario", "optimizer", "backward", "model"]


class Site(Struct, frozen=True):
    """A call in one of the user's files. `end` is its last line and byte, from Python 3.11 on."""

    file: str
    line: int
    end: tuple[int, int] | None = None


class Made(Struct, kw_only=True):
    """An object of class `name`. `site` is None unless the user's own code calls that class.
    `callers` are the user's calls that led straight to it, innermost first."""

    name: str
    site: Site | None = None
    callers: list[Site] = []


class Loader(Made, kw_only=True):
    workers: int
    pinned: bool
    batch_size: int | None
    samples: int | None


class Optimizer(Made, kw_only=True):
    """`options` has those of "fused" and "foreach" that it takes, with their values."""

    options: dict[str, bool | None]


class Trainer(Made, kw_only=True):
    """Hugging Face's `TrainingArguments`, or Lightning's `Trainer`.

    Arguments that a parser made have no site, and are `held` by a variable instead.
    """

    library: Literal["transformers", "lightning"]
    held: "Variable | None" = None
    checkpoints: bool = False


class Variable(Struct):
    """An expression that gives an object, while the call at `site` runs."""

    expression: str
    site: Site


class Model(Struct, kw_only=True):
    """`calls` is the user's part of the stack at its call, outermost first.

    `returns_tensor` says that the last of those calls gives the model's own floating-point output.
    """

    variable: Variable | None
    calls: list[Site]
    convolves: bool = False
    is_channels_last: bool = False
    checkpoints: bool = False
    returns_tensor: bool = False


class Survey(Struct, kw_only=True):
    """`stack` is the user's as a step ends, and `backward` that at its first backward pass."""

    loop: LoopKind
    files: list[str]
    arguments: list[str] = []
    stack: list[Site] = []
    backward: list[Site] = []
    models: list[Model] = []
    loaders: list[Loader] = []
    optimizers: list[Optimizer] = []
    trainer: Trainer | None = None
    batches_a_step: int = 0
    device: str = "cpu"
    device_bytes: int | None = None
    cores: int = 1
    threads: int = 1
    has_bfloat16: bool = False
    has_tf32: bool = False
    has_plain_malloc: bool = False
    trains: bool = False
    keeps_outputs: bool = False
    is_compiled: bool = False
    is_half_precision: bool = False
    uses_tf32: bool = False
    uses_cudnn_benchmark: bool = False
    uses_inference_mode: bool = False

    @property
    def on_cuda(self) -> bool:
        return self.device == "cuda"

    def trainer_of(self, library: str) -> Trainer | None:
        return self.trainer if self.trainer and self.trainer.library == library else None
