model m[N](x: f32[N, 4]) -> y {
  state s: f32[4]
  s = s + 1
  return x
}
# ---- expected
error: 's' is a variable, and '=' would not change it
  --> net.dsl:3:3
   |
 3 |   s = s + 1
   |   ^
   = write it with s := ...
