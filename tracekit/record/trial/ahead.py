"""What one trial had to import, so that later ones are forked with it loaded.

Imports that a script's own modules or a library's first call make can take longer than its steps.
"""

import re
import sys
from collections.abc import Container, Iterable

from tracekit.analysis.lines.files import is_own

# As they load, these start no GPU, write none of the user's files and need no thread of theirs.
_LIBRARIES = {
    *("torch", "torchvision", "torchaudio", "torchmetrics", "triton", "timm", "einops"),
    *("transformers", "peft", "accelerate", "datasets", "diffusers", "tensorboard"),
    *("lightning", "pytorch_lightning", "fsspec", "gcsfs", "s3fs"),
    *("numpy", "scipy", "sympy", "pandas", "sklearn", "PIL"),
}
_SETS_VARIABLES = re.compile(
    r"environ(\[.*\] *=[^=]| *\|=|\.(update|setdefault|pop))|putenv|dotenv"
)


def imported_since(earlier: Container[str]) -> list[str]:
    """Statements that load the same again."""
    statements = []
    for name, module in list(sys.modules.items()):
        if name not in earlier and name.partition(".")[0] in _LIBRARIES:
            file = getattr(module, "__dict__", {}).get("__file__")
            if isinstance(file, str) and not is_own(file):
                statements.append(f"import {name}")
    if "import torch._inductor.compile_fx" in statements:
        statements.append("from tracekit.record.internals import hash_compiler; hash_compiler()")
    return statements


def may_set_variables(sources: Iterable[str]) -> bool:
    """A library that is loaded ahead would miss them."""
    return any(map(_SETS_VARIABLES.search, sources))
