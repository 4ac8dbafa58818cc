"""Names of the annotations that the recorder writes into a trace and the reader looks for."""

PHASE_PREFIX = "phase: "
MODULE_PREFIX = "module: "  # then the path, percent-encoded where Kineto would alter it
