"""The store of versioned, immutable artifacts."""
