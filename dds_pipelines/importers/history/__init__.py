"""The SCD2 tables: their versions of each key, and what a delivery changes in them."""
