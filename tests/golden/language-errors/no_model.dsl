def f(x) { return x }
# ---- expected
error: net.dsl has no model
   = write one as: model net[N](x: f32[N, 4]) -> y { return x }
