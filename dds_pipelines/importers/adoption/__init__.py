"""Takes over an SCD2 table that another program has kept."""
