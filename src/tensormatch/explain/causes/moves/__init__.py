"""Causes that leave the values right, but in the wrong places."""
