"""The failure that uptraining reports without a traceback."""


class UptrainError(Exception):
    """A failure that the user can put right."""
