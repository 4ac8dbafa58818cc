"""Formatting only: every figure is worked out before it gets here."""
