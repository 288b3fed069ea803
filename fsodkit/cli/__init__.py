"""The CLI. Each command parses its options, calls one stage and prints the result."""
