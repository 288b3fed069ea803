"""One typed function a verb: artifacts in, artifact out. This is the Python API."""
