// The layers of language models that keep a state of a fixed size in place of a cache, such as Gated DeltaNet.
#include <algorithm>
#include <cmath>

#include "base/check.hpp"
#include "formats/onnx/operator_table.hpp"
#include "graph/composites/loops.hpp"
#include "graph/composites/math.hpp"
#include "graph/composites/shapes.hpp"
#include "graph/composites/windows.hpp"

namespace pumice::onnx {
namespace {

Items causal_convolution(const Call& call) {
  require<UnsupportedError>(call.integer("ndim", 1) == 1, "ndim={} is not supported", call.integer("ndim", 1));
  const Value x = call.ranked(0, 3);
  const Value filter = call.ranked(1, 3);
  const WindowAxis axis{.size = Builder::require_static(filter.size(2)), .dilation = call.integer("dilation", 1)};
  require<ModelError>(axis.size > 0 && axis.dilation > 0 && axis.dilation <= kMaxElements / axis.size,
                      "the kernel's size is {} and its dilation {}", axis.size, axis.dilation);
  const Shape history{x.size(0), x.size(1), axis.span() - 1};
  const Value past = call.has(3) ? reshape(call.ranked(3, 3), history) : broadcast_to(scalar_like(x, 0), history);
  if (x.size(2) == 0) return {x, past};

  const Value samples = concat({past, x}, 2);
  const Value y = convolve(samples, filter, call.optional(2), {axis}, Builder::require_static(x.size(1)));
  const bool is_gated = call.choice("activation", {"none", "silu", "swish"}) != "none";
  return {is_gated ? y * sigmoid(y) : y, slice(samples, 2, {x.size(2), history[2], 1})};
}

// One token's part of each input, or all tokens' with time as a first axis. The last axes are those of a head's state,
// which is [batch, heads, key size, value size].
enum Part : uint8_t {
  kQueries,  // [..., the queries that share the head, key size]
  kKey,      // [..., 1, key size]
  kValue,    // [..., 1, value size]
  kDecay,    // [..., key size or 1, 1], or a scalar that goes unused
  kRate,     // [..., 1, 1], likewise
};

// There is a state for each head of values. Heads of keys may be fewer, and those of queries fewer or more.
struct Heads {
  int64_t queries;
  int64_t keys;
  int64_t values;
};

Heads standard_heads(const Call& call) {
  const int64_t keys = call.integer("kv_num_heads");
  if (!call.flag("v_num_heads")) return {call.integer("q_num_heads"), keys, keys};
  require<ModelError>(call.integer("q_num_heads") == keys, "with v_num_heads, q_num_heads must equal kv_num_heads");
  return {keys, keys, call.integer("v_num_heads")};
}

// Microsoft's operator counts the values' heads in kv_num_heads. The keys' heads are as wide as the queries'.
Heads contrib_heads(const Call& call) {
  const int64_t queries = call.integer("q_num_heads");
  const Size keys = floor_div(call[1].size(-1) * queries, call[0].size(-1));
  return {queries, Builder::require_static(keys), call.integer("kv_num_heads")};
}

Values tokens_by_time(const Call& call, const Heads& heads) {
  const int64_t shared = std::min(heads.queries, heads.values);
  require<ModelError>(shared > 0 && heads.keys > 0 && heads.values % heads.keys == 0 &&
                          std::max(heads.queries, heads.values) % shared == 0,
                      "{} heads of queries, {} of keys and {} of values do not fit together", heads.queries, heads.keys,
                      heads.values);
  const auto split = [&](size_t index, const Size& count, const Size& rows) {
    const Value x = swap_axes(cast(call.ranked(index, 3), DType::kF32), 0, 1);
    return reshape(x, {call[0].size(1), call[0].size(0), count, rows, floor_div(x.size(2), count * rows)});
  };
  const Value unused = call.builder().scalar(DType::kF32, 0);
  return {repeat_each(split(0, shared, heads.queries / shared), 2, heads.values / shared),
          repeat_each(split(1, heads.keys, 1), 2, heads.values / heads.keys), split(2, heads.values, 1),
          call.has(4) ? exp(swap_axes(split(4, heads.values, 1), 3, 4)) : unused,
          call.has(5) ? split(5, call[5].size(-1), 1) : unused};
}

// The next state, the token's results, and perhaps that state again, to be collected.
Values absorb(const Call& call, Value state, const Values& token) {
  const Value key = swap_axes(token[kKey], 2, 3);
  if (call.has(4)) state = state * broadcast_to(token[kDecay], state.shape());
  Value update = token[kValue];
  if (call.has(5)) update = broadcast_to(token[kRate], update.shape()) * (update - matmul(token[kKey], state));
  state = state + key * update;
  Values results{state, matmul(token[kQueries], state)};
  if (call.is_used(2)) results.push_back(state);
  return results;
}

// The last state, and then what `absorb` collects, by time.
Values absorb_all(const Call& call, Value state, const Values& tokens) {
  const Size& steps = tokens[kKey].size(0);
  if (steps == 0) {
    const Shape results = joined(sizes_between(tokens[kQueries], 0, 4), {state.size(3)});
    return {state, broadcast_to(scalar_like(state, 0), results),
            broadcast_to(scalar_like(state, 0), joined({0}, state.shape()))};
  }
  const auto step = [&](Value time, const Values& now, Values token) {
    for (Value& part : token) {
      if (part.rank() > 0) part = steps == 1 ? take(part, 0, 0) : gather(part, time, 0, op::Gather::Bounds::kClamped);
    }
    return absorb(call, now[0], token);
  };
  if (steps != 1) return repeat(call.builder(), steps, {state}, tokens, step);
  Values results = step(index_scalar(call.builder(), 0), {state}, tokens);
  for (Value& result : std::span(results).subspan(1)) result = unsqueeze(result, {0});
  return results;
}

Items linear_attention(const Call& call, const Heads& heads) {
  const std::string_view rule = call.choice("update_rule", {"gated_delta", "linear", "gated", "delta"});
  require<ModelError>(call.has(4) == rule.starts_with("gated") && call.has(5) == rule.ends_with("delta"),
                      "update_rule is {:?}, but just the gated rules take a decay, and just the delta rules a beta",
                      rule);
  const Values tokens = tokens_by_time(call, heads);
  const Size& key_size = tokens[kKey].size(4);
  const Shape shape = joined(sizes_between(tokens[kValue], 1, 3), {key_size, tokens[kValue].size(4)});
  const Value past = call.has(3) ? call.ranked(3, 4) : scalar_like(call[0], 0);
  const Values results = absorb_all(call, broadcast_to(cast(past, DType::kF32), shape), tokens);

  double scale = call.real("scale", 0);
  if (scale == 0) scale = 1 / std::sqrt(Builder::require_static(key_size));
  Items outputs{cast(merge_axes(swap_axes(results[1], 0, 1), 2, 5) * scale, call[0].dtype()),
                cast(results[0], past.dtype())};
  if (call.is_used(2)) outputs.emplace_back(cast(swap_axes(results[2], 0, 1), past.dtype()));
  return outputs;
}

constexpr Operator kOperators[] = {
    {"CausalConvWithState", 4, causal_convolution},
    {"LinearAttention", 6, [](const Call& call) { return linear_attention(call, standard_heads(call)); }},
    {"com.microsoft.CausalConvWithState", 4, causal_convolution, "one spatial axis"},
    {"com.microsoft.LinearAttention", 6, [](const Call& call) { return linear_attention(call, contrib_heads(call)); }},
};

}  // namespace

OperatorSection linear_attention_operators() { return {"Linear attention", kOperators}; }

}  // namespace pumice::onnx
