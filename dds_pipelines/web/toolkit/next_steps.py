"""Messages name their next step as a command. A page shows the way to that step instead.

Only what stands in backticks is read, as a command, an option or a setting.
"""

import re
import shlex
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import quote, urlencode

from markupsafe import Markup

from dds_pipelines.web.access.model import Account


class Step(NamedTuple):
    """Where on the pages a command's work is done. {} stands for the command's argument."""

    label: str
    path: str
    is_for_admins: bool = False
    # The options that fill in the page's form, and those that the page does without.
    fields: tuple[str, ...] = ()
    implied: tuple[str, ...] = ()
    # Whether the label names a page, and not a button.
    is_place: bool = False


_GATEWAY, _IMPORTER, _JOB = "/dds/gateways/{}", "/dds/importers/{}", "/dds/jobs/{}"
_RANGE = ("from", "to", "replace")
STEPS: Mapping[str, Step] = {
    "check": Step("the Check page", "/dds/check", True, is_place=True),
    "export activate": Step("Activate on the job's page", _JOB),
    "export backfill": Step("Backfill on the job's page", _JOB, False, _RANGE, ("missing",)),
    "export catalog": Step("the catalogue", "/dds/catalogue", fields=("source",)),
    "export run": Step("Start export on the job's page", _JOB, fields=_RANGE),
    "gateway copy": Step("Refresh on the gateway's page", _GATEWAY, True),
    "gateway inventory": Step("the gateway's inventory", _GATEWAY, True, (), ("cached", "tables")),
    "gateway purge": Step("Purge", f"{_GATEWAY}/purge", True, ("tenant",), ("yes",)),
    "gateway reopen": Step("Reopen", f"{_GATEWAY}/reopen", True, ("tenant", "year")),
    "gateway run": Step("Refresh on the gateway's page", _GATEWAY, True, implied=("failed",)),
    "import undo": Step("Undo on the importer's page", _IMPORTER, True, implied=("yes",)),
    "import unlock": Step("Unlock on the importer's page", _IMPORTER, True),
    "import unlock --accept": Step("Accept on the importer's page", _IMPORTER, True),
    "import unlock --reject": Step("Set aside on the importer's page", _IMPORTER, True),
    "runs acknowledge": Step("Acknowledge", "/dds/runs/{}"),
    "runs list": Step("the list of runs", "/dds/runs"),
    "runs show": Step("the page of run {}", "/dds/runs/{}", is_place=True),
    "user list": Step("the list of users", "/dds/users", True),
}
# Settings and options, by what the forms and buttons call them.
_LABELS = {
    "allow_empty": "Allow empty windows",
    "backfill_from": "Backfills go back to",
    "day_start": "Days start at",
    "draft": "Draft",
    "exclude": "Exclude",
    "factor": "Factor",
    "look_back_windows": "Look-back",
    "min_completeness_percent": "Completeness at least",
    "resample": "Resample by",
    "sum_as": "Add the series up as",
    "variety_suffix": "Suffix for the varieties",
    "--accept-loss": "Accept on the gateway's page",
    "--force": "Reload everything",
    "--replace": "Replace",
    "--truncate": "Empty and reload on the gateway's page",
    "--valid-from": "Valid from on the importer's page",
}
# These take the server's files, its database's logins, or tables that are not the job's own.
_FOR_OPERATOR = (
    "dds db reader",
    "dds gateway draft",
    "dds gateway setup",
    "dds import adopt",
    "--also-source-id",
)
# The word that leads to a command has to suit the button or page that takes its place.
_CODE = re.compile(r"(?:\b([Rr]un|with) )?`([^`]*)`")
_VERBS = {"Run": "Use", "run": "use"}
_COMMAND = re.compile(rf"dds ({'|'.join(STEPS)})(?: (\w[\w.-]*))?( --.*)?")


def on_pages(message: str, account: Account | None) -> Markup:
    """A message as HTML. What is in backticks is code, or a link if a page does its work."""
    html, rest = Markup(), 0
    for found in _CODE.finditer(message):
        html, rest = html + message[rest : found.start()], found.end()
        word, code = found[1] or "", found[2]
        if label := _label_of(code):
            html += Markup("{}<b>{}</b>").format(word and f"{word} ", label)
        elif way := _way_to(code, account):
            html += _phrased(word, html, *way)
        elif code.startswith(_FOR_OPERATOR):
            html += _phrased(word, html, "the help of whoever operates the server")
        else:
            html += Markup("{}<code>{}</code>").format(word and f"{word} ", code)
    return html + message[rest:]


def _label_of(code: str) -> str | None:
    """The label of an option, whatever its value, or of a setting that is to be switched on."""
    return _LABELS.get(code.split()[0] if code.startswith("--") else code.removesuffix(": true"))


def _way_to(code: str, account: Account | None) -> tuple[str, str, bool] | None:
    """The label of the command's step, its URL if the account may go there, and `is_place`."""
    if not (command := _COMMAND.fullmatch(code)):
        return None
    name, argument = command[1], command[2] or ""
    options = _options(command[3] or "")
    for option in [option for option in options if f"{name} --{option}" in STEPS][:1]:
        name = f"{name} --{option}"
        del options[option]
    step = STEPS[name]
    if not options.keys() <= {*step.fields, *step.implied}:
        return None
    label = step.label.format(argument)
    if step.is_for_admins and not (account and account.is_admin):
        return f"{label} (admins only)", "", step.is_place
    query = urlencode({option: options[option] for option in step.fields if option in options})
    url = step.path.format(quote(argument)) + (query and f"?{query}")
    return label, url if argument or "{}" not in step.path else "", step.is_place


def _options(text: str) -> dict[str, str]:
    """The options of a command line by name. A flag is "on", as a ticked box is."""
    options, name = {}, ""
    with suppress(ValueError):
        for word in shlex.split(text):
            name, value = (word[2:], "on") if word.startswith("--") else (name, word)
            options[name] = value
    return options


def _phrased(word: str, before: str, label: str, url: str = "", is_place: bool = False) -> Markup:
    if not word and before.rstrip()[-1:] in ("", "."):
        label = label[0].upper() + label[1:]
    lead = "on " if is_place and word == "with" else word and f"{_VERBS.get(word, word)} "
    return Markup('{0}<a href="{2}">{1}</a>' if url else "{0}{1}").format(lead, label, url)
