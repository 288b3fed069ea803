"""Synthetic aerial scenes with annotations, for the demo and for tests."""
