"""From a run's images to batches on the device."""
