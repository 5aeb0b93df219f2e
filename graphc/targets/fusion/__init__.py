"""What generated kernels have in common on any device: channels-last ops, and the parts of a fused body."""
