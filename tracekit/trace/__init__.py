"""From bytes to one immutable columnar event table: nesting, launch links and repairs."""
