"""Starts, watches and stops the processes of `dds up`."""
