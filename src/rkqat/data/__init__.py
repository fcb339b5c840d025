"""Data sets: readers, images, calibration sources and the demo scenes."""
