"""Why a score is what it is, how sure it is, and how two detectors differ."""
