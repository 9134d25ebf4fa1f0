"""An importer's config files, and the drafting of a layout from a delivery."""
