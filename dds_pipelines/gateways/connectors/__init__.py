"""Sources other than SQL databases. Each `*_spec` module is its config, and loads quickly."""
