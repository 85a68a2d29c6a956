"""The one exception that users see."""


class InputError(ValueError):
    """A file or an argument that stepwatch cannot use. The message is one line and names the cause."""
