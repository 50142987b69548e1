"""Kept only for pickles."""
