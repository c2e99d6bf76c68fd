"""The exception for errors that the user can correct."""


class InputError(ValueError):
    """An invalid file, directory or setting. The message names it, the cause and the remedy."""
