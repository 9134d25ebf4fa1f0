"""The type of an error decides what happens next: retry, give up, or fix the config."""

from collections.abc import Iterable
from dataclasses import dataclass
from difflib import get_close_matches

from dds_pipelines.core.secrets import redact


@dataclass(frozen=True)
class Problem:
    """One fault in one config file."""

    file: str
    field: str
    message: str
    remedy: str = ""
    # Something that `dds check` announces, and that stops nothing.
    is_warning: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "message", redact(self.message))

    @property
    def public(self) -> "Problem":
        """The problem as every login may read it, without keys that could name series."""
        group, _, key = self.field.partition(".")
        if not key or group not in ("points", "varieties", "labels", "where", "retired"):
            return self
        return Problem(self.file, group, "An entry is not valid", "`dds check` shows which.")

    def __str__(self) -> str:
        place = ": ".join(part for part in (self.file, self.field) if part)
        end = "" if self.message.endswith("?") else "."
        return f"{place}: {self.message.rstrip('.')}{end} {self.remedy}".rstrip()


class DdsError(Exception):
    """A failure whose message is written for users, and is shown without a traceback."""

    exit_code = 1
    # Such a message stays out of Dagster, where every login can read every event.
    shows_data = False


class TransientError(DdsError):
    """A failure that may pass by itself, so the retry policy applies."""


class PermanentError(DdsError):
    """A failure that cannot pass by itself, so the run fails at once."""


class Unreachable(TransientError):
    """A database, server or folder does not answer or denies access."""


class BadData(TransientError):
    """Input that cannot be read as declared. Its sender may still replace it."""

    shows_data = True


class UsageError(PermanentError):
    """A command or request asks for something that cannot be done."""

    exit_code = 2


class InvalidConfig(PermanentError):
    """One or more config files have problems."""

    exit_code = 2

    def __init__(self, *problems: Problem) -> None:
        self.problems = tuple(dict.fromkeys(problems))
        self.shows_data = any(problem.public != problem for problem in problems)
        super().__init__("\n".join(map(str, self.problems)))


class Cancelled(DdsError):
    """A user stopped the run."""


def describe(error: BaseException) -> str:
    """The error as users may read it, free of secrets."""
    text = str(error).strip()
    if not isinstance(error, DdsError):
        text = f"{type(error).__name__}: {text}".rstrip(": ")
    return redact(text)


def may_show_data(error: BaseException | None) -> bool:
    """Whether an error's message may quote data. One that is not ours always may."""
    return not isinstance(error, DdsError) or error.shows_data


def describe_publicly(error: BaseException) -> str:
    """Describe an error for readers who may not be allowed to see the data."""
    if may_show_data(error):
        return f"{type(error).__name__}. Its message may quote data, so it is not shown here."
    return describe(error)


def closest(word: str, choices: Iterable[str]) -> str | None:
    """The choice that the word is most likely a misspelling of, if any."""
    by_lower_case = {choice.lower(): choice for choice in sorted(choices)}
    close = get_close_matches(word.lower(), by_lower_case, n=1)
    return by_lower_case[close[0]] if close else None


def suggest(word: str, choices: Iterable[str]) -> str:
    """A remedy for a misspelt name."""
    known = sorted(choices)
    if guess := closest(word, known):
        return f'Did you mean "{guess}"?'
    if not known:
        return "There are none yet."
    return f"Choose from: {', '.join(known[:20])}{', ...' if len(known) > 20 else ''}."
