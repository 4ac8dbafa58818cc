"""Record PyTorch models under the profiler, and summarize any trace."""
