"""The paper's experiments, rerun on any preset and any amount of data."""
