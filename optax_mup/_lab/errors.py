"""Errors that the command line reports in one line, without a traceback."""


class UserError(Exception):
    """Its message is one line with the cause and the remedy."""

    exit_status = 1


class Diverged(UserError):
    """The loss blew up. `train` fails with it, and an experiment records it as a result."""


class Preempted(UserError):
    """The run was asked to stop, and can go on later."""

    # EX_TEMPFAIL of sysexits.h, which means "try again later". The usual 143 would not say whether
    # the run had time to save.
    exit_status = 75


class Abort(UserError):
    """One process failed in work that the others wait on, so it must exit at once."""
