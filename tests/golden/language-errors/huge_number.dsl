model m[N](x: f32[N, 4]) -> y {
  return x * 9 ** 9 ** 9
}
# ---- expected
error: too many bits in a whole number: the limit is 256
  --> net.dsl:2:14
   |
 2 |   return x * 9 ** 9 ** 9
   |              ^^^^^^^^^^^
