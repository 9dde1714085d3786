"""The GGUF reader, with its quantized types."""
