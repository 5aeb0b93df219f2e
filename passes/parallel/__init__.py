"""The passes that give each rank its part, and the layouts and costs that they go by."""
