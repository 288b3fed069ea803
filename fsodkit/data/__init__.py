"""Training data built from artifacts: splits, shots and labelled images."""
