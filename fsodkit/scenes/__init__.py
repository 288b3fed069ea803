"""Rasters: windows, radiometry, georeference and the tile grid."""
