"""The staging database: its tables, their state, and the transactions that write them."""
