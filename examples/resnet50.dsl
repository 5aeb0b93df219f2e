# ResNet-50, with the keys of timm's and torchvision's checkpoints.

def bottleneck(x, width, stride) {
  y = x |> conv2d(width, 1, bias=false) as conv1 |> batch_norm() as bn1 |> relu()
        |> conv2d(width, 3, stride=stride, pad=1, bias=false) as conv2 |> batch_norm() as bn2 |> relu()
        |> conv2d(4 * width, 1, bias=false) as conv3 |> batch_norm() as bn3
  if x.shape != y.shape {
    x = x |> conv2d(4 * width, 1, stride=stride, bias=false) as downsample.0 |> batch_norm() as downsample.1
  }
  return relu(x + y)
}

def stage(x, width, blocks, stride) {
  for i in range(blocks) { x = bottleneck(x, width, stride if i == 0 else 1) as {i} }
  return x
}

model resnet50[N, classes = 1000](image: f32[N, 3, 224, 224]) -> logits {
  return image
    |> conv2d(64, 7, stride=2, pad=3, bias=false) as conv1 |> batch_norm() as bn1 |> relu()
    |> max_pool(3, stride=2, pad=1)
    |> stage(64, 3, 1) as layer1  |> stage(128, 4, 2) as layer2
    |> stage(256, 6, 2) as layer3 |> stage(512, 3, 2) as layer4
    |> mean(axes=[2, 3]) |> linear(classes) as fc
}
