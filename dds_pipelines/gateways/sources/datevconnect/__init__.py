"""DATEVconnect Accounting as a source."""
