"""Folders of files in the DATEV format as sources."""
