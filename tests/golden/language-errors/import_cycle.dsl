import "net.dsl"
# ---- expected
error: the imports form a cycle: net.dsl -> net.dsl
  --> net.dsl:1:8
   |
 1 | import "net.dsl"
   |        ^^^^^^^^^
