# A small conv-BN-ReLU classifier for 28x28 grey images, such as Fashion-MNIST.

def block(x, width) {
  return x |> conv2d(width, 3, pad=1, bias=false) as conv |> batch_norm() as bn |> relu()
}

model fashion[N, width = 32](image: f32[N, 1, 28, 28]) -> logits {
  return image
    |> block(width) as block1 |> max_pool(2)
    |> block(2 * width) as block2 |> max_pool(2)
    |> block(2 * width) as block3
    |> flatten() |> dropout(0.3) |> linear(10) as fc
}
