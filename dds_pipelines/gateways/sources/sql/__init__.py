"""SQL databases as sources: where the tables lie, and the queries on them."""
