"""A job, block or template as a form reads and changes it. What a user types stays text."""

import os
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

from dds_pipelines.config.documents import read_document, read_text
from dds_pipelines.config.editing import EditedMeanwhile, edit_file
from dds_pipelines.config.folder import ConfigFolder, hash_files
from dds_pipelines.config.validation import validate
from dds_pipelines.config.variables import escape_variables, expand
from dds_pipelines.core.errors import InvalidConfig, Problem
from dds_pipelines.exports import ConfigLoader
from dds_pipelines.storage.durable import sync
from dds_pipelines.storage.file_locks import exclusive
from dds_pipelines.web.access.accounts import Accounts
from dds_pipelines.web.access.model import Refused
from dds_pipelines.web.forms.fields import FLAG, NUMBER, FieldFormat, whole_number
from dds_pipelines.web.toolkit.errors import FormErrors, NotFound
from dds_pipelines.web.toolkit.request_context import RequestContext

_NAME = re.compile(r"[A-Za-z0-9]+([-_][A-Za-z0-9]+)*")
_LONGEST_NAME = 60
_LONGEST_TEXT = 100_000
_LONGEST_AUDITED = 300
# What the validator says to the writer of a file, and what a form says instead.
_FORM_WORDS = {
    r" Add it\.": "",
    r"valid integer.*": "whole number.",
    r"valid (number|decimal).*": "number, such as 0.5.",
    r"Set `?draft`? or `?active`? to false": "Untick one of them",
    r"(time zone\.) Choose from.*": r"\1 Pick one from the list, such as Europe/Vienna.",
    r"greater than or equal to": "at least",
    r"less than or equal to": "at most",
    r"(Tuple|List|Value) should have at least 1 item.*": "Choose at least one.",
    r"(Tuple|List|Value) should have at most (\d+) items.*": r"Give at most \2.",
    r"^(This value does not fit|It has no value)\. ": "",
}


@dataclass(frozen=True)
class Kind:
    """A kind of config file that has a form: a job, a block or a template."""

    # As the audit trail names it.
    noun: str
    folder: Callable[[ConfigLoader], ConfigFolder[Any]]
    # By their place in the file, such as `retry.max_attempts`.
    fields: Mapping[str, FieldFormat]


class Document:
    """One config file, as it is written. Variables are never filled in for a form."""

    def __init__(self, context: RequestContext, kind: Kind, name: str | None) -> None:
        """Without a name, it is the new file that the form names."""
        self._context, self.kind, self.project_folder = context, kind, context.site.project_folder
        self.loader = ConfigLoader(self.project_folder)
        self.folder = kind.folder(self.loader)
        self.is_new = name is None
        # The fields whose values stay out of the audit trail, which admins of any clearance read.
        self.confidential: Collection[str] = ()
        self.name = context.field("name") if name is None else name
        if not self.is_new and name not in self.folder.names:
            raise NotFound(f'There is no {self.folder.noun} "{name}".')
        # Taken before the file is read, so that a save in between is noticed.
        self.version = "" if self.is_new else hash_files(self.folder.path(self.name))

    @property
    def label(self) -> str:
        return self.project_folder.label(self._path)

    @property
    def _path(self) -> Path:
        if self.is_new:
            return self.folder.folder / f"{self.name}.yaml"
        return self.folder.path(self.name)

    @cached_property
    def _written(self) -> dict[str, Any]:
        document = {} if self.is_new else read_document(self._path, self.label)
        if not isinstance(document, dict):
            raise InvalidConfig(Problem(self.label, "", "This is not a set of fields", "Edit it."))
        return document

    @property
    def author(self) -> str | None:
        """The file's author. It is read from an invalid file too, so that they can correct it."""
        if self.is_new:
            return self._context.account.email
        try:
            author = expand(self._written.get("author"), self.project_folder.variable)[0]
        except InvalidConfig:
            return None
        return author.strip().lower() if isinstance(author, str) else None

    @cached_property
    def values(self) -> dict[str, str]:
        """What the form shows at first."""
        as_typed = expand(self._written, lambda name: f"${{{name}}}")[0]
        return {name: form.show(_at(as_typed, name)) for name, form in self.kind.fields.items()}

    def save(self, sent: Mapping[str, str], check: Callable[[Any], None]) -> None:
        """Writes only the fields that differ from `values`. Raises FormErrors.

        `check` gets the model of the file as it would be, and may raise InvalidConfig.
        """
        sent = {**self.values, **sent}
        if self.is_new or not self._context.account.is_admin:
            sent["author"] = self._permitted_author(sent["author"])
        changed = [name for name in self.kind.fields if sent[name] != self.values[name]]
        if not self.is_new and self._context.field("version") != self.version:
            raise self._conflict(changed)
        document, errors = self._with({name: sent[name] for name in changed})
        errors |= self._name_errors()
        is_handed_over = "author" in changed and sent["author"]
        if is_handed_over and not Accounts(self._context.connection).find(sent["author"]):
            errors["author"] = "There is no such account."
        try:
            label = "the form" if "name" in errors else self.label
            spec = validate(self.folder.model, document, label, self.project_folder.variable)
            if not errors:
                check(spec)
        except InvalidConfig as error:
            errors = self._by_field(error, label) | errors
        if errors:
            raise FormErrors(errors)
        if changed:
            self._write(document, changed, sent)

    def submitted(self) -> dict[str, str]:
        """Return the values that the form sent.

        An unticked box is not sent. Any other field that is missing stays as it is.
        """
        context = self._context
        return {
            name: context.field(name) and "on" if form is FLAG else context.field(name)
            for name, form in self.kind.fields.items()
            if form is FLAG or name in context.form
        }

    def refuse(self, field: str, message: str) -> NoReturn:
        raise InvalidConfig(Problem(self.label, field, message))

    def delete(self) -> None:
        with exclusive(self.project_folder.var / "config.lock"):
            self._path.unlink(missing_ok=True)
            sync(self._path.parent)
        self._context.audit("delete", f"{self.kind.noun} {self.name}")

    def _permitted_author(self, wanted: str) -> str:
        account = self._context.account
        current = account.email if self.is_new else self.values["author"]
        if wanted not in ("", current) and not account.is_admin:
            raise Refused("Only admins may name another author.")
        return wanted or current

    def _with(self, texts: Mapping[str, str]) -> tuple[dict[str, Any], dict[str, str]]:
        document, errors = deepcopy(self._written), {}
        for name, text in texts.items():
            try:
                if len(text) > _LONGEST_TEXT:
                    raise ValueError(f"This is over {_LONGEST_TEXT:,} characters.")
                _put(document, name, _escaped(self.kind.fields[name].read(text)))
            except ValueError as error:
                errors[name] = str(error)
        return document, errors

    def _name_errors(self) -> dict[str, str]:
        if not self.is_new:
            return {}
        if len(self.name) > _LONGEST_NAME or not _NAME.fullmatch(self.name):
            rule = f"Use up to {_LONGEST_NAME} letters and digits, with - or _ between words."
            return {"name": rule}
        for other in self.folder.names:
            if comparable(other) == comparable(self.name):
                return {"name": f'The {self.folder.noun} "{other}" exists already.'}
        return {}

    def _by_field(self, error: InvalidConfig, label: str) -> dict[str, str]:
        errors: dict[str, str] = {}
        for problem in error.problems:
            places = [n for n in ("name", *self.kind.fields) if _is_within(problem.field, n)]
            # A problem of a whole group is shown at its first field.
            places += [n for n in self.kind.fields if n.startswith(f"{problem.field}.")]
            if problem.file == label and places:
                text = f"{problem.message.rstrip('.')}. {problem.remedy}"
                for pattern, words in _FORM_WORDS.items():
                    text = re.sub(pattern, words, text)
                errors.setdefault(places[0], text.strip())
            else:
                errors[""] = f"{errors.get('', '')}\n{problem.public}".strip()
        return errors

    def _conflict(self, differing: list[str]) -> FormErrors:
        notice = (
            "Someone else saved this while you were editing, so nothing of yours was saved. "
            "The fields that differ are marked. Save again to replace theirs with yours."
        )
        marks = {name: f"Saved now: {self.values[name] or '(nothing)'}" for name in differing}
        return FormErrors({"": notice} | marks, 409)

    def _write(self, document: dict[str, Any], changed: list[str], sent: Mapping[str, str]) -> None:
        for name, form in self.kind.fields.items():
            # A changed group of fields is written whole, and its numbers were read as text.
            if form is NUMBER and isinstance(text := _at(document, name), str):
                _put(document, name, whole_number(text))
        changes = {key: document.get(key) for key in (name.split(".")[0] for name in changed)}
        # A file that does not exist hashes like an empty one.
        expected = self.version or hash_files(Path(os.devnull))
        try:
            edit_file(self.project_folder, self._path, changes, expected_hash=expected)
        except EditedMeanwhile:
            raise self._conflict([]) from None
        action = "create" if self.is_new else "edit"
        self._context.audit(action, f"{self.kind.noun} {self.name}", self._changes(changed, sent))

    def _changes(self, changed: list[str], sent: Mapping[str, str]) -> str:
        """Each changed field with its old and new value, for the audit trail."""

        def line(name: str) -> str:
            texts = [sent[name]] if self.is_new else [self.values[name], sent[name]]
            shown = " -> ".join(text[:_LONGEST_AUDITED] or "(nothing)" for text in texts)
            return f"{name}: {'(confidential)' if name in self.confidential else shown}"

        return "\n".join(map(line, changed))


def users_of(folder: ConfigFolder[Any], name: str, uses: Callable[[Any], bool]) -> list[str]:
    """The files whose spec `uses` something, and the broken ones that mention its name."""
    users, word = [], re.compile(rf"(?<![\w-]){re.escape(name)}(?![\w-])")
    for other in folder.names:
        try:
            users += [other] * uses(folder.get(other))
        except InvalidConfig:
            with suppress(InvalidConfig):
                users += [other] * bool(word.search(read_text(folder.path(other), "")))
    return users


def comparable(name: str) -> str:
    """Normalise a name, so that names which a file system or Dagster would confuse are equal."""
    return name.lower().replace("-", "_")


def _is_within(field: str, name: str) -> bool:
    return field == name or field.startswith((f"{name}.", f"{name}["))


def _at(document: Any, place: str) -> Any:
    for key in place.split("."):
        document = document.get(key) if isinstance(document, dict) else None
    return document


def _put(document: dict[str, Any], place: str, value: Any) -> None:
    """None removes the field, and its group with the last of them."""
    key, _, rest = place.partition(".")
    if rest:
        group = document[key] if isinstance(document.get(key), dict) else {}
        _put(group, rest, value)
        value = group or None
    if value is None:
        document.pop(key, None)
    else:
        document[key] = value


def _escaped(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _escaped(entry) for key, entry in value.items()}
    if isinstance(value, list):
        return list(map(_escaped, value))
    return escape_variables(value) if isinstance(value, str) else value
