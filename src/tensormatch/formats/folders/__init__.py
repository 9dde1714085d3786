"""Formats that span several files: folders of each kind, and sharded checkpoints."""
