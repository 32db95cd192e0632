"""Read other frameworks' checkpoints, and write densenet's model format and ONNX."""
