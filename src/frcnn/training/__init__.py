"""Training: views of the images, batches, the loop, and the folder that a run writes."""
