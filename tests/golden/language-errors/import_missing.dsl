import "blocks.dsl"
# ---- expected
error: cannot read blocks.dsl: No such file or directory
  --> net.dsl:1:8
   |
 1 | import "blocks.dsl"
   |        ^^^^^^^^^^^^
