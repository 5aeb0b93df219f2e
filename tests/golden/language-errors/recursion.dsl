def f(x) { return f(x) }
model m[N](x: f32[N, 4]) -> y {
  return f(x)
}
# ---- expected
error: too many calls inside one another: the limit is 48
  --> net.dsl:1:19
   |
 1 | def f(x) { return f(x) }
   |                   ^^^^
   = in f, called at net.dsl:1:19
   = in f, called at net.dsl:3:10
