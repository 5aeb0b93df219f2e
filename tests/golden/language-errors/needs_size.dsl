model m[N, S](x: f32[N, 1, S]) -> y {
  return conv1d(x, 4, 3)
}
# ---- expected
error: conv needs the size of S
  --> net.dsl:2:10
   |
 2 |   return conv1d(x, 4, 3)
   |          ^^^^^^^^^^^^^^^
   = pass --dim S=<size>, or dims={'S': <size>} in Python
