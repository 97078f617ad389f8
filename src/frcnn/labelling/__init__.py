"""Finding wrong labels, and mending them. Only `cross_validation` imports torch."""
