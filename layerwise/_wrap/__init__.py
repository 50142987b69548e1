"""The two ways in which LARC limits an optimizer: fused with its step, or around it."""
