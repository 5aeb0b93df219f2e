"""How values and ops are split over ranks, for `partition`."""
