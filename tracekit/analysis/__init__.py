"""Pure functions from the event table to small tables. Times go out in microseconds."""
