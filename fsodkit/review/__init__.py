"""`fsodkit review`: a local page for drawing examples, correcting detections and checking sample plots."""
