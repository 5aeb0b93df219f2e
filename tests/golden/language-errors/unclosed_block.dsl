model m(x: f32[4]) -> y {
  return x
# ---- expected
error: unexpected end of the file
  --> net.dsl:2:11
   |
 2 |   return x
   |           ^
   = expected an expression or '}'
