"""The error for a mistake that the user can mend."""


class UserError(ValueError):
    """Names a cause and a remedy. Commands print it without a traceback."""
