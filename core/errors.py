"""The exception tree. Every message says what happened, where, and what to do next."""


class QedflowError(Exception):
    """The base of every error that qedflow raises on purpose."""

    alerted = False
    """It stopped a run that had begun, whose last alert has told of it."""


class UsageError(QedflowError):
    """Bad input or configuration, found before any work. The exit code is 2."""


class InputError(UsageError):
    """A problem set or manuscript cannot be read."""


class CannotStartError(InputError):
    """No work on this problem is possible until a person changes something."""


class ConfigError(UsageError):
    """The configuration is wrong, or names something that is not there."""


class FolderBusyError(UsageError):
    """Another process owns the output folder or the problem."""


class JournalError(QedflowError):
    """A journal is damaged, or was written by a newer qedflow."""


class DiskFullError(QedflowError):
    """A write found no space. It changed nothing, and can be tried again."""


class CallFailedError(QedflowError):
    """An endpoint refused a call or stayed down. The problem fails until it is retried."""


class ContextTooShortError(CallFailedError):
    """Not even a first prompt fits the model's context."""


class JunkRepliesError(CallFailedError):
    """Every try was empty, looped or leaked control markers, which points at the server."""


class UnparseableError(QedflowError):
    """A reply is whole, but is not in the form that its prompt asked for."""


class NoUsableReplyError(QedflowError):
    """The endpoint works, but every try gave a cut-off, empty, looping or unparseable reply."""


class ContextOverflowError(NoUsableReplyError):
    """The conversation leaves no room for a reply in the model's context."""


class UntranslatableError(QedflowError):
    """A request to the bridge has a part that is malformed, or that the model's protocol cannot carry."""

    def __init__(self, param: str, why: str) -> None:
        super().__init__(f"{param}: {why}")
        self.param = param


class LiteratureUnavailableError(QedflowError):
    """A catalogue or a paper's text cannot be had now. It says nothing about whether the paper exists."""


class ShareUsedError(QedflowError):
    """The problem's share of the clock is over, so it starts no new writing."""


class OutOfTimeError(QedflowError):
    """At the measured speed, the work would not be finished by the deadline."""


class BudgetSpentError(QedflowError):
    """A limit on tokens or dollars allows no further call."""
