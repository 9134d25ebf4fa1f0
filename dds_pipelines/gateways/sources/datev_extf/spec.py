"""The gateway file of a folder of DATEV exports."""

from typing import Literal

from pydantic import Field

from dds_pipelines.gateways.connector import Table
from dds_pipelines.gateways.sources.folder_spec import FolderSource, Pattern
from dds_pipelines.gateways.sources.presets import PresetGateway
from dds_pipelines.sources.file_options import Encoding

POSTINGS = "Buchungsstapel"
EXTF_TABLES = {  # by format category
    "21": POSTINGS,
    "16": "Debitoren/Kreditoren",
    "20": "Kontenbeschriftungen",
    "46": "Zahlungsbedingungen",
    "48": "Diverse Adressen",
    "65": "Wiederkehrende Buchungen",
}


class ExtfSource(FolderSource):
    """A folder of files in the DATEV format."""

    kind: Literal["datev_extf"] = Field(description="Files in the DATEV format (EXTF or DTVF).")
    files: Pattern | None = Field(
        None,
        description="A pattern below the folder, such as `**/*.zip` for the files in all ZIPs. "
        "Default: all .csv and .txt files that are not packed.",
    )
    encoding: Encoding = Field("windows-1252", description="Some programs write utf-8 instead.")


class ExtfGateway(PresetGateway):
    """A gateway that reads files in the DATEV format."""

    source: ExtfSource = Field(description="The folder to read.")

    def preset(self) -> list[Table]:
        return [
            Table(name, "accounting" if name == POSTINGS else "master_data")
            for name in EXTF_TABLES.values()
        ]

    def declared_tables(self) -> list[Table]:
        """Only the files tell which master data there is."""
        return [t for t in self.chosen_tables() if self.datasets or t.name == POSTINGS]
