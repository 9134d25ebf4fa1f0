"""Forms that edit config files."""
