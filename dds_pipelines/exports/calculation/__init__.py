"""Resamples, scales and adds up the series of a block, in exact decimals."""
