# A bottleneck ResNet with one block a stage. --set blocks=2 gives the deeper sibling.

import "resnet50.dsl"

model resnet9[N, blocks = 1, classes = 10](image: f32[N, 3, 224, 224]) -> logits {
  return image
    |> conv2d(64, 7, stride=2, pad=3, bias=false) as conv1 |> batch_norm() as bn1 |> relu()
    |> max_pool(3, stride=2, pad="same")
    |> stage(64, blocks, 1) as layer1  |> stage(128, blocks, 2) as layer2
    |> stage(256, blocks, 2) as layer3 |> stage(512, blocks, 2) as layer4
    |> avg_pool(7) |> flatten() |> linear(classes) as fc
}
