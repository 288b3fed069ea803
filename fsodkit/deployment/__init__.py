"""A model as one file to distribute: a zip archive or an ONNX graph, with its provenance."""
