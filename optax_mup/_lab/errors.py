"""The ways to end that the command line reports in one line, without a traceback."""


class UserError(Exception):
    """Its message is one line with the cause and the remedy."""

    exit_status = 1


class Diverged(UserError):
    """It ends a single run, and is one more result in an experiment."""


class Preempted(UserError):
    """The run was asked to stop, and can go on later."""

    # EX_TEMPFAIL of sysexits.h, which means "try again later". The usual 143 would not say whether
    # the run had time to save.
    exit_status = 75


class Stranding(UserError):
    """A failure after which the other processes may be waiting for this one, and cannot be told."""
