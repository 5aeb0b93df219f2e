# A bottleneck ResNet for 32x32 images, of 9 * blocks + 2 layers: --set blocks=111 gives 1,001.

def bottleneck(x, width, stride) {
  y = x |> conv2d(width, 1, bias=false) as conv1 |> batch_norm() as bn1 |> relu()
        |> conv2d(width, 3, stride=stride, pad=1, bias=false) as conv2 |> batch_norm() as bn2 |> relu()
        |> conv2d(4 * width, 1, bias=false) as conv3 |> batch_norm(weight_init=0.1) as bn3
  if x.shape != y.shape { x = conv2d(x, 4 * width, 1, stride=stride) as skip }
  return relu(x + y)
}

model deep_resnet[N, blocks = 2](image: f32[N, 3, 32, 32]) -> logits {
  x = image |> conv2d(16, 3, pad=1, bias=false) as conv1 |> batch_norm() as bn1 |> relu()
  for stage in range(3) {
    for i in range(blocks) {
      x = bottleneck(x, 16 * 2 ** stage, 2 if stage > 0 and i == 0 else 1) as layer{stage + 1}.{i}
    }
  }
  return x |> mean(axes=[2, 3]) |> linear(10) as fc
}
