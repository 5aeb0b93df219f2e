model m[N](x: f32[N, 4]) -> y {
  width = 3
  return linear(x, widht)
}
# ---- expected
error: unknown name 'widht'
  --> net.dsl:3:20
   |
 3 |   return linear(x, widht)
   |                    ^^^^^
   = did you mean 'width'?
