"""What LossScaler is made of: the scale, its policies, and the work on gradients."""
