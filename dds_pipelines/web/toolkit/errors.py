"""Errors that only the pages and the API raise, and the text that they show of others."""

from collections.abc import Mapping

from dds_pipelines.core.errors import DdsError, InvalidConfig, UsageError, describe


class NotFound(UsageError):
    """The URL names nothing."""


class Gone(UsageError):
    """The URL named something once."""


class FormErrors(UsageError):
    """Messages by field. That of "" is about the form as a whole."""

    def __init__(self, errors: Mapping[str, str], status: int = 400) -> None:
        super().__init__(" ".join(errors.values()))
        self.errors, self.status = errors, status


def page_text(error: DdsError) -> str:
    """Like `describe`, but config problems name no series."""
    if isinstance(error, InvalidConfig):
        return "\n".join(str(problem.public) for problem in error.problems)
    return describe(error)
