"""Writes what opkit has derived from a formula into files."""
