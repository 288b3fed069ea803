"""Users' annotation files: discovery, readers, validation and writers."""
