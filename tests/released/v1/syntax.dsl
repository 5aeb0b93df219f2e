# Every form of the grammar, and every predefined name.
import "blocks.dsl"

widths = [4, 4,]; first, second = (1, 2)

def pair(x, shift = 1_0.0e-1,) { return x + shift, x - shift }

model syntax[N, depth = 2, mode = "plain",](x: f32[N, 4], index: i32[N], flag: bool[], count: i64) -> (y: f32[N, 4], numbers, picked,) {
  param w: f32[4, 4] = normal(std=.5)
  param unset: f32[4]
  state calls: f32[] = 3
  before = calls
  calls := calls + 1
  h = x @ w + unset after [calls]
  for i, width in enumerate(widths[:depth]) { h = residual(h, width) as stage.{i} }
  h = h
    |> residual()   # a numbered scope
    |> linear(4, weight=w, bias=False, split=[[1, 1], [1, 1]]) as shared
  if mode == 'loud' { h *= 2 } elif depth > 5 and not training { h /= 2 } else if depth <= 0 or depth >= 9 { h -= 1 }
  else { h += before }
  up, down = pair(h)
  h = where((up < 3.5) or not (down != 2) and flag, up ** 2 % 3, -down / +2) if x.rank == 2 else none
  total = 0
  for a, b in zip(range(1, 7, 2), reversed([1, 2, 3])) { total += a * b // 2 }
  whole = [total, len(x.shape), int(2.7), round(2.6), floor(2.5), ceil(2.5), abs(-2), min(1, 2), max([3, 4]), prod([2, 3])]
  real = [float(second), sum([1, 2]), sqrt(4), exp(0), log(1), pi, min(inf, first), 1 if None == none and True == true else 0]
  picked = cast(index, x.dtype) + x[:, 1] + x[:, ::-2][:, none, -1][:, 0] + x[:, 1:3][:, 0] + cast(count, f32) * N
  return h, concat([cast(tensor(whole), f32), tensor(real)]), picked
}
