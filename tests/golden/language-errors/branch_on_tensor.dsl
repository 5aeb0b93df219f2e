model m[N](x: f32[N, 4]) -> y {
  if sum(x) > 0 { x = -x }
  return x
}
# ---- expected
error: cannot branch on a tensor: its value is unknown at compile time
  --> net.dsl:2:6
   |
 2 |   if sum(x) > 0 { x = -x }
   |      ^^^^^^^^^^
   = choose between tensors with where(condition, a, b)
