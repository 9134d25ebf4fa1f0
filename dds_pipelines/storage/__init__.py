"""PostgreSQL: the private server, connections, locks, bulk COPY and migrations."""
