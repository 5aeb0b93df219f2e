# Nine convolutions for 28x28 digits, each followed by batch norm: what does BN cost in memory?
# Try --set bn=false, or --set prelu=true.

model bn_convnet[N, bn = true, prelu = false](image: f32[N, 1, 28, 28]) -> logits {
  x = image
  for i in range(1, 10) {
    width = 64 * 2 ** ((i - 1) // 3)
    stride = 2 if i % 3 == 0 else 1
    x = conv2d(x, width, 3, stride=stride, pad=1, weight_init=xavier_uniform(), bias_init=0) as conv{i}
    if bn { x = batch_norm(x) as bn{i} }
    if prelu { x = prelu(x, per_channel=true) as prelu{i} }
  }
  return x |> flatten() |> linear(10, weight_init=xavier_uniform(), bias_init=0) as fc
}
