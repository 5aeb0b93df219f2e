model m[N](x: f32[N, 4]) -> y {
  return linear(x, 4) as fc{j}
}
# ---- expected
error: unknown name 'j'
  --> net.dsl:2:26
   |
 2 |   return linear(x, 4) as fc{j}
   |                          ^^^^^
