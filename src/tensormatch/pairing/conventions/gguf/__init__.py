"""What llama.cpp's converter does to a model of Transformers: to its tensors and its settings."""
