"""What the ledger and the mail say of a successful export."""

import hashlib
from collections.abc import Sequence
from typing import Any

from dds_pipelines.core.wording import counted
from dds_pipelines.exports.config.spec import BlockSpec
from dds_pipelines.exports.series.extraction import Extract
from dds_pipelines.runs.model import Outcome


def success(extract: Extract, revision: int, report: Sequence[str], **result: Any) -> Outcome:
    """The outcome of a published window: its counts, report lines and warnings."""
    counts = extract.counts
    lines = [f"Exported: {counted(counts['rows'], 'value')} of {counts['series']:,} series"]
    if revision > 1:
        lines.append(f"Revision: {revision}, which supersedes the earlier exports of this range")
    if counts["expected"]:
        expected = counted(counts["expected"], "expected value")
        lines.append(f"Completeness: {counts['delivered']:,} of {expected}")
    if counts["missing"]:
        result["incomplete"] = True
    result |= {"revision": revision, "confidentiality": str(extract.selection.confidentiality)}
    return Outcome(result=counts | result, report=[*lines, *report], warnings=extract.warnings)


def fingerprint(extract: Extract) -> tuple[str, str | None]:
    """Hashes of what the job asked for, and of what it found.

    The first tells an edit of the job, which repeats no window, from a change in the data.
    """
    searches = sorted((block.spec.source, _asked_for(block.spec)) for block in extract.job.blocks)
    return hashlib.sha256(repr(searches).encode()).hexdigest()[:16], extract.tally.digest


def _asked_for(block: BlockSpec) -> str:
    # The hashes are stored, so a further field counts only where it is set.
    fields = {"points", "varieties", "where", "text", *block.model_dump(exclude_defaults=True)}
    return block.model_dump_json(include=fields - {"source", "description", "author", "labels"})
