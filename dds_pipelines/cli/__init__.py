"""The `dds` command; the only place that prints."""
