"""Peer scripts. Each prints its metrics as JSON on the last line of stdout."""
