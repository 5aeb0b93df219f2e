# Each batch norm here follows a tanh, so for inference it folds forward, into the next linear layer.

model mlp[N](image: f32[N, 784]) -> logits {
  x = image
  for i in range(1, 4) {
    x = x |> linear(200, bias_init=1.0) as fc{i} |> tanh() |> batch_norm() as bn{i}
  }
  return linear(x, 10) as fc4
}
