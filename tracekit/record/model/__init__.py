"""A step's modules, their marks in the trace, and what they cost."""
