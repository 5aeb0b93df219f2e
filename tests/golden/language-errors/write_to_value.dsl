model m[N](x: f32[N, 4]) -> y {
  x := x + 1
  return x
}
# ---- expected
error: 'x' is not a param or a state
  --> net.dsl:2:3
   |
 2 |   x := x + 1
   |   ^
   = bind a name with '='
