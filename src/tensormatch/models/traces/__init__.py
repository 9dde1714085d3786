"""What one run of a model computed, in memory, on disk, or as a saved recording."""
