"""Chat services and webhooks, which Apprise reaches by one URL each."""

import logging
from collections.abc import Callable

from pydantic import SecretStr

from dds_pipelines.core.errors import Unreachable, UsageError


def open_channel(url: SecretStr) -> Callable[[str, str, bool], None]:
    """A function that sends a title and a text there, as bad news or as good news."""
    import apprise

    # Its messages quote the URL, which is the secret.
    logging.getLogger("apprise").disabled = True
    channel = apprise.Apprise()
    if not channel.add(url.get_secret_value()):
        raise UsageError(
            "This is no URL that Apprise knows. Paste the URL of a Teams workflow or a Slack "
            "webhook, or write jsons://HOST/PATH for any other webhook."
        )

    def send(title: str, text: str, is_bad: bool) -> None:
        kind = apprise.NotifyType.FAILURE if is_bad else apprise.NotifyType.SUCCESS
        if not channel.notify(text, title, kind, body_format=apprise.NotifyFormat.TEXT):
            raise Unreachable("It cannot be reached, or it refuses the message.")

    return send
