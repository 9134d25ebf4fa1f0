"""A project's folders, settings and strictly typed config files."""
