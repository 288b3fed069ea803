"""A two-stage detector from swappable parts: tensors in, tensors out."""
