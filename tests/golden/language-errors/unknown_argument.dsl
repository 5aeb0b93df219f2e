model m[N](x: f32[N, 4]) -> y {
  return linear(x, 4, bais=false)
}
# ---- expected
error: linear has no argument 'bais'
  --> net.dsl:2:10
   |
 2 |   return linear(x, 4, bais=false)
   |          ^^^^^^^^^^^^^^^^^^^^^^^^
   = did you mean 'bias'?
