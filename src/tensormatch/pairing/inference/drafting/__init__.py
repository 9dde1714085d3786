"""Turns the copies that the search found into few rules, and marks those that look wrong."""
