"""The passes that give each rank its part, and the shardings and costs that they go by."""
