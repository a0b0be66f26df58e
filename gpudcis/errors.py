"""The errors that a user can cause. Each message is one line that names the file, the invalid value and the remedy."""


class GpudcisError(Exception):
    """The base class of all expected errors."""


class InputError(GpudcisError):
    """A usage error: invalid settings, manifest, annotations, model or device."""


class SlideError(GpudcisError):
    """One slide cannot be analysed; the rest of a batch continues."""


class MissingColumnError(InputError):
    """A table has no header row with the required columns."""
