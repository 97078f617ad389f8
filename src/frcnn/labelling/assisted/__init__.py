"""The labelling page: what it stores, what it suggests, and which photo it shows next."""
