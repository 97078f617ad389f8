"""The errors that a user can mend. The command line prints these without a traceback."""


class FrcnnError(Exception):
    """A problem with an input or a setting. The message says where it is and what to do."""


class DatasetError(FrcnnError):
    """Annotations or detections cannot be read."""


class ImageError(FrcnnError):
    """An image cannot be read."""


class ModelError(FrcnnError):
    """A model file or pretrained weights cannot be loaded."""


class SettingError(FrcnnError):
    """An option has a value that cannot be used."""


class TrainingError(FrcnnError):
    """A training run cannot start or go on."""
