"""Fills a state from a snapshot."""
