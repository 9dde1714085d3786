"""Files of text: arrays that are printed, and settings as JSON or YAML."""
