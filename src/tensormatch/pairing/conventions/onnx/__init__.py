"""What ONNX's exporters, optimizers and quantizers do to a model's weights."""
