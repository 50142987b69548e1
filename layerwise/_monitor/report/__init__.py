"""`python -m layerwise report`: reads a NormMonitor log, summarises it and plots it."""
