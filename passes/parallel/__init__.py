"""The passes of the parallel stage give each rank its part of a graph, by the shardings and costs defined here."""
