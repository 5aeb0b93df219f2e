"""Makes a quantized model of a float one, and measures what that costs."""
