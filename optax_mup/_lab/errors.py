"""The one kind of failure that the command line reports without a traceback."""


class UserError(Exception):
    """Its message is one line with the cause and the remedy."""


class Diverged(UserError):
    """It ends a single run, and is one more result in an experiment."""
