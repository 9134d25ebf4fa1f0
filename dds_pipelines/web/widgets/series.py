"""What the catalogue, blocks, templates and jobs show of a source's series."""

from collections.abc import Sequence

from dds_pipelines.core.confidentiality import Confidentiality
from dds_pipelines.core.errors import DdsError, describe
from dds_pipelines.exports import Block, Catalogs, ConfigLoader, Series
from dds_pipelines.web.toolkit.request_context import RequestContext

_MOST_COLUMNS = 6


def metadata_columns(series: Sequence[Series]) -> list[str]:
    """Return the metadata fields that a table of these series shows."""
    return list(dict.fromkeys(name for one in series for name in one.metadata))[:_MOST_COLUMNS]


def highest_level(loader: ConfigLoader, blocks: Sequence[Block]) -> Confidentiality:
    """Return the highest confidentiality among the blocks' series."""
    return Catalogs(loader).of_blocks(blocks)


def source_trouble(context: RequestContext, error: DdsError) -> str:
    """Describe a source's failure, as far as the user may read it.

    What a source says when it fails names hosts and tables, and may quote data.
    """
    if context.account.is_admin and not error.shows_data:
        return describe(error)
    return "Try again later, or tell an admin, who can see why with `dds check`."
