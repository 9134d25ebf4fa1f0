"""Reads series from CSV, xlsx and Parquet files."""
