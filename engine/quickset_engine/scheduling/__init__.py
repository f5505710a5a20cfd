"""Which sequences run, and what fits in memory."""
