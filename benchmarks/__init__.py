"""Benchmarks of fsodkit and its peers. See docs/performance.md for the method."""
