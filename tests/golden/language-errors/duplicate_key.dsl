model m[N](x: f32[N, 4]) -> y {
  x = linear(x, 4) as fc
  return linear(x, 4) as fc
}
# ---- expected
error: 'fc.weight' is declared twice
  --> net.dsl:3:10
   |
 3 |   return linear(x, 4) as fc
   |          ^^^^^^^^^^^^^^^^^^
   = first declared here
  --> net.dsl:2:7
   |
 2 |   x = linear(x, 4) as fc
   |       ^^^^^^^^^^^^^^^^^^
   = give each its own name; to share weights, write `as &name`, or b.scope(name, reuse=True)
