"""Operators' acceptances of deliveries that a guard has stopped, kept by checksum."""

from dds_pipelines.importers.delivery.inbox import Delivery
from dds_pipelines.storage.connections import Connection, fetch_value


def accept(connection: Connection, importer: str, checksum: str) -> None:
    """Record that the delivery with this checksum may pass the guards."""
    statement = "INSERT INTO dds.accepted_deliveries VALUES (%s, %s) ON CONFLICT DO NOTHING"
    connection.execute(statement, [importer, checksum])


def is_accepted(connection: Connection, importer: str, delivery: Delivery) -> bool:
    """Whether an operator has accepted exactly these bytes."""
    query = "SELECT 1 FROM dds.accepted_deliveries WHERE importer = %s AND checksum = %s"
    return bool(fetch_value(connection, query, [importer, delivery.checksum()]))


def withdraw_all(connection: Connection, importer: str) -> None:
    """Withdraw all acceptances, which were judged against a history that has now changed."""
    connection.execute("DELETE FROM dds.accepted_deliveries WHERE importer = %s", [importer])
