# Its weights outweigh its activations, so splitting them beats splitting the batch. Try --ranks 4 --parallel auto.

model wide_mlp[N, width = 2048, depth = 8](image: f32[N, 784]) -> logits {
  x = image
  for i in range(depth) {
    x = x |> linear(width, weight_init=kaiming_normal()) as layers.{i} |> relu()
  }
  return linear(x, 10) as head
}
