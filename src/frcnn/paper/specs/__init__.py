"""The settings of the detectors that came before and after Faster R-CNN."""
