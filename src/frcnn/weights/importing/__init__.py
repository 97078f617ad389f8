"""Making our networks of other libraries' checkpoints."""
