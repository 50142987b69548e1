"""Executors that run the passes of a step: plain torch, a CPU kernel and a CUDA kernel."""
