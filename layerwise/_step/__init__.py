"""Taking a step: the stepper, its tables of layers, and the checks on what they hold."""
