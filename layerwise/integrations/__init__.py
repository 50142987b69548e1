"""Callbacks for training frameworks. Each module imports its framework, and this one none."""
