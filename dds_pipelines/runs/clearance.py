"""Clearances, and the one rule for who may read the parts of a run that can quote data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

from dds_pipelines.core.confidentiality import Confidentiality
from dds_pipelines.core.errors import DdsError
from dds_pipelines.runs.model import Run
from dds_pipelines.storage.connections import Connection, fetch_value


def clearance_of(connection: Connection, email: str) -> Confidentiality | None:
    """Return an account's clearance: public if it was removed, None if it never existed."""
    query = """SELECT CASE WHEN removed_at IS NULL THEN clearance ELSE 'public' END
               FROM dds.accounts WHERE email = %s"""
    level = fetch_value(connection, query, [email.strip().lower()])
    return None if level is None else Confidentiality(level)


class Classifier(Protocol):
    """Tells how confidential an export run is today, or raises DdsError if it cannot."""

    def of_results(self, run: Run) -> Confidentiality:
        """The level of its file and its warnings, which hold only the exported series."""

    def of_errors(self, run: Run) -> Confidentiality:
        """The level of its errors, which can quote anything in its sources."""


@dataclass(frozen=True)
class Audience:
    """The readers of a text. Several people together have the lowest of their rights."""

    clearance: Confidentiality
    is_admin: bool
    # Whether they are the job's author, or are named in its `notify`.
    is_involved: bool = True

    def may_read(self, level: Callable[[], Confidentiality]) -> bool:
        """Whether they are cleared for the data.

        Data whose level cannot be found out counts as strictly confidential.
        """
        try:
            return self.clearance is max(Confidentiality) or level() <= self.clearance
        except DdsError:
            return False


def audience_of(connection: Connection, addresses: Sequence[str]) -> Audience:
    """Return a mail's recipients as an audience. An address without an account is public."""
    query = """SELECT coalesce(clearance, 'public'), coalesce(role <> 'user', false)
               FROM unnest(%s::text[]) address
               LEFT JOIN dds.accounts ON email = lower(address) AND removed_at IS NULL"""
    rows = connection.execute(query, [list(addresses)]).fetchall()
    return Audience(min(Confidentiality(row[0]) for row in rows), all(row[1] for row in rows))


class Disclosure:
    """A run's texts, as far as an audience may read them."""

    def __init__(self, run: Run, audience: Audience, classifier: Classifier | None) -> None:
        self._run, self._audience, self._classifier = run, audience, classifier

    @cached_property
    def shows_results(self) -> bool:
        return self._allows(lambda classifier: classifier.of_results(self._run))

    @cached_property
    def shows_errors(self) -> bool:
        """Whether they may read the errors of all attempts, and log lines above info."""
        return self._allows(lambda classifier: classifier.of_errors(self._run))

    @property
    def error(self) -> str | None:
        run = self._run
        is_guarded = run.error and run.error_shows_data
        return run.error if is_guarded and self.shows_errors else run.public_error

    @property
    def warnings(self) -> Sequence[str]:
        return self._run.warnings if self._run.warnings and self.shows_results else ()

    def _allows(self, level: Callable[[Classifier], Confidentiality]) -> bool:
        audience, classifier = self._audience, self._classifier
        if self._run.flow != "export":
            # Staging and history tables have no levels.
            return audience.is_admin
        return (audience.is_admin or audience.is_involved) and audience.may_read(
            lambda: level(classifier) if classifier else max(Confidentiality)
        )
