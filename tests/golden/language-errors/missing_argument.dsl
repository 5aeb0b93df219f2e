model m[N](x: f32[N, 4]) -> y {
  return linear(x)
}
# ---- expected
error: in the call of linear: missing a required argument: 'features'
  --> net.dsl:2:10
   |
 2 |   return linear(x)
   |          ^^^^^^^^^
   = it takes (x, features, bias, weight, weight_init, bias_init, name)
