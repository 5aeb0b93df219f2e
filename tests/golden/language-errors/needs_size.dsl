model m[N, S](x: f32[N, 1, S]) -> y {
  return linear(x, 4)
}
# ---- expected
error: linear needs the size of S
  --> net.dsl:2:10
   |
 2 |   return linear(x, 4)
   |          ^^^^^^^^^^^^
   = pass --dim S=<size>, or dims={'S': <size>} in Python
