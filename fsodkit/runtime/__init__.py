"""The device, its precision, and the processes that share the work."""
