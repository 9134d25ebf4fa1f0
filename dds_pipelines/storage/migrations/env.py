"""Alembic's entry point."""

from alembic import context

context.configure(connection=context.config.attributes["connection"], version_table_schema="dds")
context.run_migrations()
