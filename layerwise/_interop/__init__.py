"""The only place that knows another library's classes and functions by name."""
