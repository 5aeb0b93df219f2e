# Batch norm and PReLU written out by hand, with state, writes and ordering edges.

def hand_norm(x, momentum = 0.9, eps = 1e-5) {
  width = x.shape[1]
  param weight: f32[width] = ones()
  param bias: f32[width] = zeros()
  state running_mean: f32[width] = zeros()
  state running_var: f32[width] = ones()
  if training {
    mu = mean(x, axes=[0])
    running_mean := running_mean - momentum * (running_mean - mu)
    running_var := running_var - momentum * (running_var - variance(x, axes=[0], unbiased=true))
    y = (x - mu) / sqrt(variance(x, axes=[0]) + eps) * weight + bias
    return y after [running_mean, running_var]
  }
  return (x - running_mean) / sqrt(running_var + eps) * weight + bias
}

# The slopes are made non-negative first; the optimizer's update comes after that write.
def clamped_prelu(x) {
  param weight: f32[x.shape[1]] = 0.25
  weight := relu(weight)
  return prelu(x, weight=weight)
}

model bn_prelu[N](x: f32[N, 512]) -> logits {
  return x |> hand_norm() as bn |> clamped_prelu() as prelu
}
