"""The files inside artifacts.

Stored keys are an interface. They are written out as strings here, or are the fields of a pydantic model.
"""
