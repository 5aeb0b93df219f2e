model m[N](x: i64[N]) -> y {
  return x + 0.5
}
# ---- expected
error: cannot use a float with i64
  --> net.dsl:2:10
   |
 2 |   return x + 0.5
   |          ^^^^^^^
   = convert with cast(x, f32)
