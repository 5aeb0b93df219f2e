model m[N](x: f32[N, 4]) -> y {
  return linear(x, 4 / 2)
}
# ---- expected
error: 'features' of linear must be a whole number, not 2.0
  --> net.dsl:2:10
   |
 2 |   return linear(x, 4 / 2)
   |          ^^^^^^^^^^^^^^^^
