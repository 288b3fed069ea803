"""Counting objects from detections and a checked sample of plots."""
