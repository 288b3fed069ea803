"""The one scene predictor: windows in, merged boxes out."""
