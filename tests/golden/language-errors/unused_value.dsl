model m[N](x: f32[N, 4]) -> y {
  relu(x)
  return x
}
# ---- expected
error: the value of this expression is not used
  --> net.dsl:2:3
   |
 2 |   relu(x)
   |   ^^^^^^^
   = bind it with '=', or return it
