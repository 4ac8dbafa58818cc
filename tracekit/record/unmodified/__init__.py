"""Recording loops that someone else runs: scripts, and `tracekit.recording`."""
