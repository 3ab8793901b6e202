"""Copies a state into a slot."""
