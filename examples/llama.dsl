# A Llama-style language model. With these sizes it loads the model.safetensors of HuggingFaceTB/SmolLM2-135M-Instruct.
# The weights stay in bfloat16, and all arithmetic is in float32.

def dense(x, features) {
  param weight: bf16[features, x.shape[-1]] = normal(std=0.02)
  return linear(x, features, bias=false, weight=cast(weight, f32))
}

def normalized(x) {
  param weight: bf16[x.shape[-1]] = 1
  return rms_norm(x, eps=1e-5, weight=cast(weight, f32))
}

def as_heads(x, count) {
  return x |> reshape([x.shape[0], x.shape[1], count, -1]) |> transpose([0, 2, 1, 3])
}

def self_attention(x, start, heads, key_heads, base, context) {
  depth = x.shape[2] // heads
  q = dense(x, heads * depth) as q_proj |> as_heads(heads) |> rotary(start, base)
  k = dense(x, key_heads * depth) as k_proj |> as_heads(key_heads) |> rotary(start, base)
  v = dense(x, key_heads * depth) as v_proj |> as_heads(key_heads)
  if context and not training {
    state keys: f32[x.shape[0], key_heads, context, depth]
    state values: f32[x.shape[0], key_heads, context, depth]
    keys[:, :, start:] := k
    values[:, :, start:] := v
    y = attention(q, keys, values, mask=arange(context) <= arange(x.shape[1])[:, none] + start)
  } else {
    y = attention(q, k, v, causal=true)
  }
  return y |> transpose([0, 2, 1, 3]) |> reshape(x.shape) |> dense(x.shape[2]) as o_proj
}

def mlp(x, hidden) {
  return silu(dense(x, hidden) as gate_proj) * dense(x, hidden) as up_proj |> dense(x.shape[2]) as down_proj
}

def table(vocabulary, width) {
  param weight: bf16[vocabulary, width] = normal(std=0.02)
  return weight
}

# `start` is the position of the first token: the cache holds those before it. With `context = 0` there is no cache.
# With `last`, only the last token gets logits.
model llama[
  N, T, context = 1024, last = false,
  vocabulary = 49152, width = 576, hidden = 1536, layers = 30, heads = 9, key_heads = 3, base = 100000
](tokens: i64[N, T], start: i64[] = 0) -> logits {
  words = table(vocabulary, width) as model.embed_tokens
  x = cast(embedding(tokens, vocabulary, width, weight=words), f32)
  for i in range(layers) {
    x += normalized(x) as model.layers.{i}.input_layernorm
      |> self_attention(start, heads, key_heads, base, context) as model.layers.{i}.self_attn
    x += normalized(x) as model.layers.{i}.post_attention_layernorm |> mlp(hidden) as model.layers.{i}.mlp
  }
  x = normalized(x[:, -1:] if last else x) as model.norm
  return linear(x, vocabulary, bias=false, weight=cast(words, f32))
}
