"""A reader for each annotation format, and what the readers share."""
