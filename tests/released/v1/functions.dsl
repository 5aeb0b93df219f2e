# Every function of the library. Each output joins the results of one group.
def joined(parts) {
  flat = []
  for part in parts { flat += [flatten(cast(part, f32), 0)] }
  return concat(flat)
}

def first_values() {
  param a: f32[2, 3] = kaiming_normal(); param b: f32[2, 3] = kaiming_uniform(mode="fan_out")
  param c: f32[2, 3] = xavier_normal(); param d: f32[2, 3] = xavier_uniform(2)
  param e: f32[2] = uniform(-1, 3); param f: f32[2] = normal(1, 2)
  param g: f32[2] = constant([1, 2]); param h: f32[2] = zeros(); param i: f32[2] = ones()
  return [a, b, c, d, e, f, g, h, i]
}

model functions(x: f32[2, 4, 6, 6], label: i64[2]) -> (unary, binary, shapes, reduced, windows, layers, losses, first) {
  m = x[:, :, 0, 0]; n = x[:, :, 1, 2]; p = abs(n) + 0.5
  unary = joined([
    ceil(m), clip(m, -0.5, 0.5), cos(m), elu(m), erf(m), exp(m), floor(m), gelu(m), gelu(m, "tanh"), hard_sigmoid(m),
    hard_swish(m), leaky_relu(m), log(p), log_softmax(m), neg(m), reciprocal(p), relu(m), relu6(m * 9), rsqrt(p),
    sigmoid(m), sign(m), silu(m), sin(m), softmax(m, 0), softplus(m), sqrt(p), square(m), stop_gradient(m), tanh(m),
  ])
  binary = joined([
    add(m, n), sub(m, n), mul(m, n), div(m, p), fmod(m, p), mod(m, p), pow(p, m), maximum(m, n), minimum(m, n),
    equal(label, 1), logical_and(less(m, n), less_equal(m, 0)), logical_or(m > n, logical_not(m > 0)),
    where(m > 0, m, n), matmul(m, transpose(n)), x[:, 0, :2, :2] @ x[:, 1, :2, :2],
  ])
  shapes = joined([
    arange(3), full([2], 1.5), tensor([1, 2]), broadcast(m[:, :1], [2, 3]), gather(m, label, 1), tile(m, [1, 2]),
    gather_elements(m, unsqueeze(label, 1), 1), pad(m, [1], [2], value=3), pad(m, [1], [2], "reflect"),
    split(m, 2, 1)[1], squeeze(reshape(m, [1, -1]), 0), resize(x[:, :1], scale=2), resize(x[:, :1], [4, 5], mode="linear"),
  ])
  reduced = joined([
    sum(m, 1), mean(m, 0), max(m, 1), min(m, 1), variance(m, 1), argmax(m), sum(label), max(label),
    global_avg_pool(x), global_max_pool(x),
  ])
  windows = joined([
    avg_pool(x, 3, 2, 1), max_pool(x, 4, ceil_mode=true), lrn(x[:, :, :2, :2], 3),
    conv1d(x[:, :, 0], 2, 3), conv2d(x, 2, 3, 2, "same", groups=2), conv3d(x[:, none], 1, 3),
    conv_transpose1d(x[:, :, 0], 2, 3, 2), conv_transpose2d(x, 1, 2, 2), conv_transpose3d(x[:, none, :, :2, :2], 1, 2),
  ])
  layers = joined([
    batch_norm(m), layer_norm(m), instance_norm(x[:, :, :2, :2], affine=true), prelu(m, true), linear(m, 3),
    embedding(label, 3, 2), dropout(m),
  ])
  return unary, binary, shapes, reduced, windows, layers, joined([cross_entropy(m, label), mse(m, n)]), joined(first_values())
}
