"""Running a trained detector on images, whatever executes its network."""
