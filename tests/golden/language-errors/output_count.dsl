model m[N](x: f32[N, 4]) -> y {
  return x, x
}
# ---- expected
error: the model names 1 output(s), but this returns 2
  --> net.dsl:2:3
   |
 2 |   return x, x
   |   ^^^^^^^^^^^
