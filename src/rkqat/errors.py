class RkqatError(Exception):
    """A failure whose message tells the user the cause. It is shown without a traceback."""


class DivergedError(RkqatError):
    """Training made a value that is not finite."""
