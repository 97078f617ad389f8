"""Everything that is decided before a run's first step."""
