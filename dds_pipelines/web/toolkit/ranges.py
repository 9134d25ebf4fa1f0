"""A range of time, as forms show and send it."""

from collections.abc import Mapping
from zoneinfo import ZoneInfo

from dds_pipelines.core.calendars import Window, format_time, parse_range, parse_time
from dds_pipelines.core.errors import UsageError
from dds_pipelines.web.toolkit.errors import FormErrors


def range_values(window: Window, zone: ZoneInfo) -> dict[str, str]:
    """Format a range for a form, with an offset only where a clock change calls for one."""
    values = {}
    for name, moment in zip(("from", "to"), window, strict=True):
        local = moment.astimezone(zone)
        is_repeated = local.replace(fold=0).utcoffset() != local.replace(fold=1).utcoffset()
        values[name] = format_time(moment, zone) if is_repeated else f"{local:%Y-%m-%dT%H:%M}"
    return values


def read_range(values: Mapping[str, str], zone: ZoneInfo) -> Window:
    """Read a range from a form's values, or raise FormErrors."""
    errors = {}
    for name in ("from", "to"):
        try:
            parse_time(values[name], zone)
        except UsageError as error:
            errors[name] = str(error) if values[name] else "This field is required."
    if errors:
        raise FormErrors(errors)
    try:
        return parse_range(values["from"], values["to"], zone)
    except UsageError as error:
        raise FormErrors({"to": str(error)}) from None
