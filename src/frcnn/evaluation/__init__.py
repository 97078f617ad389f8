"""Scoring detections: one matching engine and one curve, whose rules a protocol sets."""
