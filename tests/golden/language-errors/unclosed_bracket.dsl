model m[N](x: f32[N, 4]) -> y {
  x = relu(x
  return x
}
# ---- expected
error: unexpected 'return'
  --> net.dsl:3:3
   |
 3 |   return x
   |   ^^^^^^
   = expected '(' or ')' or ',' or '='
   = a bracket on an earlier line may not be closed
