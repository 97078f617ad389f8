"""The paper's ablations, and the heads of the detectors that came before and after it."""
