"""Models and detections as Python objects, for scripts and notebooks."""
