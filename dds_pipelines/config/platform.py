"""The model of config/platform.yaml."""

from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, PositiveInt, model_validator

from dds_pipelines.config.model import MailAddress, Secret, Spec, Text, ZoneName
from dds_pipelines.core.confidentiality import Confidentiality

# Bounded, so that today plus or minus it is still a date.
Days = Annotated[PositiveInt, Field(le=100_000)]


def _encrypted(address: str) -> str:
    url = urlsplit(address)
    local = url.scheme == "http" and url.hostname in ("localhost", "127.0.0.1", "::1")
    if url.scheme != "https" and not local:
        raise ValueError("Logins would cross the network unencrypted. Use an https:// URL.")
    return address


LoginUrl = Annotated[str, AfterValidator(_encrypted)]


class Retention(Spec):
    """How long files and records are kept."""

    export_days: Days = Field(14, description="How long exported files are kept.")
    delivery_days: Days = Field(90, description="How long archived deliveries are kept.")
    log_days: Days = Field(
        90, description="How long Dagster's runs and the log lines of our runs are kept."
    )


class MailOAuth2(Spec):
    """A login to the mail server with OAuth 2 client credentials."""

    token_url: LoginUrl = Field(description="Where tokens are issued.")
    client_id: Text = Field(description="The application's id.")
    client_secret: Secret = Field(description="The application's secret.")
    scope: Text = Field(
        "https://outlook.office365.com/.default",
        description="The scope to ask for. The default is that of Microsoft 365.",
    )


class Mail(Spec):
    """The server that status reports are sent through."""

    host: Text | None = Field(
        None, description="The SMTP server. Without one, reports are written to var/mail/."
    )
    port: PositiveInt = Field(587, le=65535, description="The server's port.")
    security: Literal["starttls", "tls", "none"] = Field(
        "starttls", description="How the connection is encrypted."
    )
    ca_file: Text | None = Field(None, description="Certificates to trust, as a PEM file.")
    username: Text | None = Field(None, description="The login, if the server wants one.")
    password: Secret | None = Field(None, description="The login's password.")
    oauth2: MailOAuth2 | None = Field(None, description="Log in with a token, not a password.")
    sender: MailAddress = Field("dds@localhost", description="The From address.")

    @model_validator(mode="after")
    def _one_login(self) -> Self:
        if self.oauth2 and (self.password or not self.username):
            raise ValueError("With `oauth2`, give the mailbox as `username`, and no `password`.")
        return self


class Folders(Spec):
    """Where deliveries, exported files and logs are kept, and which groups may use them."""

    inbox: Text = Field("var/inbox", description="Holds one folder of deliveries per importer.")
    inbox_group: Text | None = Field(None, description="A system group that may deliver there.")
    spool: Text = Field("var/spool", description="Holds the exported files.")
    spool_group: Text | None = Field(None, description="A system group that may collect them.")
    logs: Text = Field("var/logs", description="Holds the log files.")
    logs_group: Text | None = Field(None, description="A system group that may read them.")


class Sessions(Spec):
    """The sessions of the web pages."""

    lifetime_hours: int = Field(12, ge=1, le=24 * 90, description="How long a login lasts.")


class GroupRights(Spec):
    """The rights that the members of one group get."""

    role: Literal["user", "admin", "system-admin"] = Field("user", description="The members' role.")
    clearance: Confidentiality | None = Field(
        None,
        description="Their highest confidentiality level. Default: internal for users, "
        "confidential for admins, strictly_confidential for system admins.",
    )
    download: bool = Field(True, description="Whether they may download exported files.")


class SingleSignOn(Spec):
    """Login through an OpenID Connect provider."""

    issuer: LoginUrl = Field(description="The OpenID Connect provider's issuer URL.")
    client_id: Text = Field(description="The client registered there for this platform.")
    client_secret: Secret | None = Field(None, description="That client's secret, if it has one.")
    groups: dict[str, GroupRights] = Field(
        min_length=1, description="The rights of each group. Members of no group are refused."
    )
    groups_claim: Text = Field("groups", description="The claim that lists a user's groups.")
    email_claim: Text = Field("email", description="The claim that holds a user's mail address.")
    scopes: tuple[Text, ...] = Field(
        ("openid", "email", "profile"), description="The scopes to ask for."
    )
    label: Text = Field("single sign-on", description="The provider's name on the login page.")
    ca_file: Text | None = Field(None, description="Certificates to trust, as a PEM file.")


class PlatformSpec(Spec):
    """The settings of the whole platform."""

    base_url: str | None = Field(
        None,
        pattern=r"^https?://[^\s/]+/?$",
        description="Where users reach the platform, for links in mail. "
        "Default: the address of the latest `dds up`.",
    )
    timezone: ZoneName = Field("UTC", description="The zone of times that belong to no job.")
    retention: Retention = Field(default_factory=Retention, description="When files are removed.")
    mail: Mail = Field(default_factory=Mail, description="How status reports are sent.")
    alerts: dict[Text, Secret] = Field(
        {},
        description="Channels that hear of failed, overdue and recovered jobs: "
        "an Apprise URL for each, by a name of your choice.",
    )
    folders: Folders = Field(default_factory=Folders, description="Other places than var/.")
    sessions: Sessions = Field(default_factory=Sessions, description="How long logins last.")
    single_sign_on: SingleSignOn | None = Field(
        None, description="Login through an OpenID Connect provider, beside local accounts."
    )
    demo: bool = Field(False, description="Keep generating the demo's source data.")
