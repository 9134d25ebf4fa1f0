"""The life of a form for a job, block or template: show, save, show again with errors, delete."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from starlette.responses import Response

from dds_pipelines.core.errors import UsageError
from dds_pipelines.web.forms.document import Document, Kind
from dds_pipelines.web.toolkit.errors import FormErrors
from dds_pipelines.web.toolkit.rendering import link
from dds_pipelines.web.toolkit.request_context import RequestContext


@dataclass(frozen=True)
class Editor:
    """Handles the form that creates, edits and deletes one kind of config file."""

    kind: Kind
    # Its form is NOUN_form.html, and its pages are under /dds/NOUNs/.
    noun: str
    # Gets the model of the file as it would be, and raises InvalidConfig or FormErrors.
    check: Callable[[RequestContext, Document, Any], None]
    # What else the form's template needs, given the values in its fields.
    choices: Callable[[Document, Mapping[str, str]], dict[str, Any]]
    submitted: Callable[[RequestContext, Document], dict[str, str]] = lambda _, file: (
        file.submitted()
    )

    def create(self, context: RequestContext, first_values: Mapping[str, str]) -> Response:
        document = Document(context, self.kind, None)
        if context.is_post:
            return self._save(context, document)
        return self._form(context, document, first_values)

    def edit(self, context: RequestContext, name: str) -> Response:
        document = self.controlled(context, name)
        if context.is_post:
            return self._save(context, document)
        return self._form(context, document, document.values)

    def controlled(self, context: RequestContext, name: str) -> Document:
        document = Document(context, self.kind, name)
        context.account.require_control(document.author)
        return document

    def delete_unused(
        self, context: RequestContext, document: Document, users: Sequence[str], plural: str
    ) -> Response:
        if users:
            listed = ", ".join(users)
            raise UsageError(f"These {plural} use {document.name}, so it stays: {listed}.")
        document.delete()
        return context.redirect(link("templates"), f"The {self.noun} {document.name} is deleted.")

    def _save(self, context: RequestContext, document: Document) -> Response:
        sent = self.submitted(context, document)
        try:
            document.save(sent, lambda spec: self.check(context, document, spec))
        except FormErrors as error:
            return self._form(context, document, sent | {"name": document.name}, error)
        notice = f"The {self.noun} {document.name} is saved."
        return context.redirect(link(f"{self.noun}s", document.name), notice)

    def _form(
        self,
        context: RequestContext,
        document: Document,
        values: Mapping[str, str],
        error: FormErrors | None = None,
    ) -> Response:
        return context.page(
            f"{self.noun}_form",
            error.status if error else 200,
            document=document,
            values=values,
            errors=error.errors if error else {},
            **self.choices(document, values),
        )
