"""The run ledger, the retry rule and status mail."""
