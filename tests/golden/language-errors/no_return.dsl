model m[N](x: f32[N, 4]) -> y {
  y = x
}
# ---- expected
error: the model m ends without a return
  --> net.dsl:1:7
   |
 1 | model m[N](x: f32[N, 4]) -> y {
   |       ^
