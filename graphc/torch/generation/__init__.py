"""`gc.generator`: the `generate` of a `transformers` model, with graphc's programs in place of its forward pass."""
