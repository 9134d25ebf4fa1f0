"""Errors, calendars and progress. No I/O."""
