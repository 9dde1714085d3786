"""Turns two containers or files into pairs of leaves, and suggests how to pair the rest."""
