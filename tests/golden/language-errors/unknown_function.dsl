model m[N](x: f32[N, 4]) -> y {
  return x |> linaer(4)
}
# ---- expected
error: unknown function 'linaer'
  --> net.dsl:2:15
   |
 2 |   return x |> linaer(4)
   |               ^^^^^^
   = did you mean 'linear'?
