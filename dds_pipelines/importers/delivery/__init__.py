"""Takes deliveries from the inbox, and reads their files as typed rows."""
