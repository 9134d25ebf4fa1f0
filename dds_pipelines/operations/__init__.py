"""Looking after a whole project: check, backup and logins for BI tools."""
