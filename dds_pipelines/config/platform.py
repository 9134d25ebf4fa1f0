"""config/platform.yaml"""

from typing import Literal

from pydantic import Field, PositiveInt

from dds_pipelines.config.model import MailAddress, Secret, Spec, Text, ZoneName


class Retention(Spec):
    export_days: PositiveInt = Field(14, description="How long exported files are kept.")
    delivery_days: PositiveInt = Field(90, description="How long archived deliveries are kept.")
    log_days: PositiveInt = Field(
        90, description="How long Dagster's runs and the log lines of our runs are kept."
    )


class Mail(Spec):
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
    sender: MailAddress = Field("dds@localhost", description="The From address.")


class Folders(Spec):
    inbox: Text = Field("var/inbox", description="Holds one folder of deliveries per importer.")
    inbox_group: Text | None = Field(None, description="A system group that may deliver there.")
    spool: Text = Field("var/spool", description="Holds the exported files.")
    spool_group: Text | None = Field(None, description="A system group that may collect them.")
    logs: Text = Field("var/logs", description="Holds the log files.")
    logs_group: Text | None = Field(None, description="A system group that may read them.")


class PlatformSpec(Spec):
    base_url: str | None = Field(
        None,
        pattern=r"^https?://[^\s/]+/?$",
        description="Where users reach the platform, for links in mail. "
        "Default: the address of the latest `dds up`.",
    )
    timezone: ZoneName = Field("UTC", description="The zone of times that belong to no job.")
    retention: Retention = Field(default_factory=Retention, description="When files are removed.")
    mail: Mail = Field(default_factory=Mail, description="How status reports are sent.")
    folders: Folders = Field(default_factory=Folders, description="Other places than var/.")
    demo: bool = Field(False, description="Keep generating the demo's source data.")
