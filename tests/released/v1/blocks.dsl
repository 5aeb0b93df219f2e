gain = 0.5

def residual(x, width = 4) {
  param scale: f32[width] = ones()
  return x + tanh(linear(x, width) as fc) * scale * gain
}
