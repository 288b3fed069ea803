"""Pipeline files: read one, expand its matrix, call the stages."""
