"""Jobs of many ranks. Each trace is reduced to a small digest, and the digests are merged."""
