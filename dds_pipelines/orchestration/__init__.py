"""Every private Dagster import, patch and direct write to its tables, and the login gate.

This is the package to review when Dagster is upgraded. docs/dagster.md lists the steps.
"""
