"""Holds what every layer needs and none owns: errors, files, locks, progress, signals and units."""
