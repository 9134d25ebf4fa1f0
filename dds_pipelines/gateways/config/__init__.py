"""The gateway file, and the selection of tenants, years and datasets."""
