def f(x):
  return x
# ---- expected
error: unexpected ':'
  --> net.dsl:1:9
   |
 1 | def f(x):
   |         ^
   = expected '{'
   = a block goes in braces: { ... }
