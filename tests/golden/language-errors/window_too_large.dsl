model m[N](x: f32[N, 1, 4, 4]) -> y {
  return max_pool(x, 5)
}
# ---- expected
error: a window of [5, 5] does not fit in an image of [4, 4]
  --> net.dsl:2:10
   |
 2 |   return max_pool(x, 5)
   |          ^^^^^^^^^^^^^^
