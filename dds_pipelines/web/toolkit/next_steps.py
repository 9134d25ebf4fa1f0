"""Messages name their next step as a command. A page shows the way to that step instead."""

import re
from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import quote, urlencode

from markupsafe import Markup

from dds_pipelines.web.access.model import Account


class Step(NamedTuple):
    """Where on the pages a command's work is done. {} stands for the command's argument."""

    label: str
    path: str
    is_for_admins: bool = False


_GATEWAY, _JOB = "/dds/gateways/{}", "/dds/jobs/{}"
_STEPS: Mapping[str, Step] = {
    "check": Step("the Check page", "/dds/check", True),
    "export activate": Step("Activate on the job's page", _JOB),
    "export backfill": Step("Backfill on the job's page", _JOB),
    "export catalog": Step("the catalogue", "/dds/catalogue"),
    "export run": Step("Start export on the job's page", _JOB),
    "gateway copy": Step("Refresh on the gateway's page", _GATEWAY, True),
    "gateway inventory": Step("the gateway's inventory", _GATEWAY, True),
    "gateway purge": Step("Purge", f"{_GATEWAY}/purge", True),
    "gateway reopen": Step("Reopen on the gateway's page", _GATEWAY, True),
    "gateway run": Step("Refresh on the gateway's page", _GATEWAY, True),
    "import undo": Step("Undo on the importer's page", "/dds/importers/{}", True),
    "import unlock": Step("the buttons on the importer's page", "/dds/importers/{}", True),
    "runs acknowledge": Step("Acknowledge", "/dds/runs/{}"),
    "runs list": Step("the list of runs", "/dds/runs"),
    "runs show": Step("the page of run {}", "/dds/runs/{}"),
    "user list": Step("the list of users", "/dds/users", True),
}
# Settings that messages name as in a file, by their labels on the forms.
_LABELS = {
    "allow_empty": "Allow empty windows",
    "allow_empty: true": "Allow empty windows",
    "backfill_from": "Backfills go back to",
    "day_start": "Days start at",
    "exclude": "Exclude",
    "factor": "Factor",
    "look_back_windows": "Look-back",
    "min_completeness_percent": "Completeness at least",
    "resample": "Resample by",
    "sum_as": "Add the series up as",
    "variety_suffix": "Suffix for the varieties",
    "--replace": "Replace",
}
# Advice that cannot be put right by a link alone.
_PHRASES = {
    r"Set `draft: false`": "Untick Draft",
    r"(`backfill_from`) in its file": r"\1 under Edit",
    r"Run `dds up`, with (.*?) on\.": r"See in Dagster that \1 is on.",
    r"See its page, or ": "See ",
    r"repeat the run with `--accept-loss .*?`, or ": "",
    r"with --force": "with Reload everything",
}
_CODE = re.compile(r"(?:\b([Rr]un|with) )?`([^`]*)`")
_COMMAND = re.compile(rf"dds ({'|'.join(_STEPS)})(?: (\w[\w.-]*))?( --.*)?")
# The options that fill in the form on the page.
_OPTION = re.compile(r" --(from|to|source|tenant) ('[^']*'|\S+)| --(replace)")
_VERBS = {"Run": "Use", "run": "use"}


def on_pages(message: str, account: Account | None) -> Markup:
    """A message as HTML. What is in backticks is code, or a link if a page does its work."""
    for pattern, words in _PHRASES.items():
        message = re.sub(pattern, words, message)
    html, rest = Markup(), 0
    for found in _CODE.finditer(message):
        html += message[rest : found.start()]
        starts_sentence = html.rstrip()[-1:] in ("", ".")
        html += _shown(found[1] or "", found[2], account, starts_sentence)
        rest = found.end()
    return html + message[rest:]


def _shown(word: str, code: str, account: Account | None, starts_sentence: bool) -> Markup:
    command = _COMMAND.fullmatch(code)
    if code in _LABELS:
        return Markup("{}<b>{}</b>").format(word and f"{word} ", _LABELS[code])
    if command is None:
        return Markup("{}<code>{}</code>").format(word and f"{word} ", code)
    step, argument = _STEPS[command[1]], command[2] or ""
    label = step.label.format(argument)
    if not word and starts_sentence:
        label = label[0].upper() + label[1:]
    is_place = word == "with" and label.startswith(("the page", "the Check page"))
    lead = "on " if is_place else word and f"{_VERBS.get(word, word)} "
    is_closed = step.is_for_admins and not (account and account.is_admin)
    if is_closed or ("{}" in step.path and not argument):
        return Markup("{}{}").format(lead, label)
    options = {
        name or flag: value.strip("'") or "on" for name, value, flag in _OPTION.findall(code)
    }
    url = step.path.format(quote(argument)) + (f"?{urlencode(options)}" if options else "")
    return Markup('{}<a href="{}">{}</a>').format(lead, url, label)
