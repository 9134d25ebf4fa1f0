"""A refresh: plans which slices to load, reads them and checks them."""
