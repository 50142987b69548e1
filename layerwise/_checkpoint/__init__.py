"""Saving and loading: our format, and those of other libraries."""
