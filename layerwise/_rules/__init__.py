"""The update rules: what each keeps in its state, and its maths in torch."""
