"""Data types and their geometry. Only `shapely_conversion` and `spatial_index` import shapely."""
