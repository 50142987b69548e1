"""The parts of NormMonitor: taking a sample, turning it into metrics, and delivering them."""
