"""Runs and cases on disk, and finding traces under a path."""
