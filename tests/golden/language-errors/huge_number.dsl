model m[N](x: f32[N, 4]) -> y {
  return x * 9 ** 9 ** 9
}
# ---- expected
error: the number is too large
  --> net.dsl:2:14
   |
 2 |   return x * 9 ** 9 ** 9
   |              ^^^^^^^^^^^
