# Large enough for the CPU's layouts and algorithms, whose ops a tuned file names.
model wide[N](image: f32[N, 3, 24, 24]) -> logits {
  x = image |> conv2d(16, 3, pad=1) as stem |> batch_norm() as bn1 |> relu()
  y = x |> conv2d(16, 3, pad=1, bias=false) as conv2 |> batch_norm() as bn2
  return relu(x + y) |> max_pool(3, 2, 1) |> conv2d(32, 1) as conv3 |> relu() |> conv2d(16, 3, 2) as conv4
    |> avg_pool(2) |> mean(axes=[2, 3]) |> linear(3) as fc
}
