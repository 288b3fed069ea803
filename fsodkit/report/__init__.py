"""HTML reports and preview images."""
