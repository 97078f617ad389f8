"""Things to look at: boxes drawn on images, and plots."""
