"""Worker processes and the profiler: the only package that imports torch."""
