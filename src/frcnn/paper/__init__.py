"""The paper's presets, schemes and tables, and the detectors that came before and after it."""
