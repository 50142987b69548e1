"""What all the optimizers share: options, state, plans and checkpoints."""
