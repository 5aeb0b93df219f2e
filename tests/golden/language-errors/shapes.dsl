def bottleneck(x) {
  y = conv2d(x, 256, 1) as conv1
  return relu(x + y)
}
model m[N](x: f32[N, 64, 56, 56]) -> y {
  return bottleneck(x) as layer1.0
}
# ---- expected
error: cannot add f32[N, 64, 56, 56] and f32[N, 256, 56, 56]: axis 1 is 64 and 256
  --> net.dsl:3:15
   |
 3 |   return relu(x + y)
   |               ^^^^^
   = in bottleneck (layer1.0), called at net.dsl:6:10
