# The files beside this one were written from it by graphc 0.1.0. They must open in every later release.
model net[N](image: f32[N, 3, 6, 6]) -> logits {
  return image |> conv2d(8, 3, pad=1) as conv |> batch_norm() as bn |> relu() |> max_pool(2)
    |> dropout(0.2) |> flatten() |> linear(3) as fc
}
