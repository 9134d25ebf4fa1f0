"""Folders of CSV, xlsx and Parquet files as sources."""
