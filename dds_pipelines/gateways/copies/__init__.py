"""Copies of the staging tables, in Parquet files or in another database."""
