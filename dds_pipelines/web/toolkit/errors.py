"""Errors that only the pages and the API raise, and the text that they show of others."""

from collections.abc import Mapping

from dds_pipelines.core.errors import DdsError, InvalidConfig, UsageError, describe


class NotFound(UsageError):
    """There is nothing at the URL (404)."""


class Gone(UsageError):
    """What was at the URL has been removed (410)."""


class FormErrors(UsageError):
    """A form's errors, by field. The key "" is for the form as a whole."""

    def __init__(self, errors: Mapping[str, str], status: int = 400) -> None:
        super().__init__(" ".join(errors.values()))
        self.errors, self.status = errors, status


def page_text(error: DdsError) -> str:
    """Like `describe`, but config problems name no series."""
    if isinstance(error, InvalidConfig):
        return "\n".join(str(problem.public) for problem in error.problems)
    return describe(error)
