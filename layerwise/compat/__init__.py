"""Drop-in replacements for the optimizers of apex and ONNX Runtime."""
