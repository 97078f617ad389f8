"""The outputs of `frcnn detect`. Each is a `pipeline.Sink`."""
