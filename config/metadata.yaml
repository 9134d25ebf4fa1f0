# yaml-language-server: $schema=../schemas/metadata.json
# Only fields with `export: true` reach an export's metadata files.
name: {caption: Name, export: true}
region: {caption: Region, export: true}
unit: {caption: Unit, export: true}
site: {caption: Kind of site, export: false}
