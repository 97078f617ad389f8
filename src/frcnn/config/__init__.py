"""What a detector is made of and how it is trained: specifications, recipes, presets and `--set`."""
