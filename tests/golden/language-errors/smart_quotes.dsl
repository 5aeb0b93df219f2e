model m[N](x: f32[N, 4]) -> y {
  return conv1d(x, 4, 3, pad=“same”)
}
# ---- expected
error: unexpected character '“' (LEFT DOUBLE QUOTATION MARK)
  --> net.dsl:2:30
   |
 2 |   return conv1d(x, 4, 3, pad=“same”)
   |                              ^
   = use straight quotes: "
