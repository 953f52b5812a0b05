"""The errors for a mistake that the user can mend."""


class UserError(ValueError):
    """Names a cause and a remedy. Commands print it without a traceback."""


class CheckpointError(UserError):
    """Pretrained weights that are missing, damaged or of a kind that is not supported."""
