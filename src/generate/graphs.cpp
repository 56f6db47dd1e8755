// The graphs that run a stage's layers over the paged cache.
#include "generate/graphs.hpp"

#include <fmt/format.h>

#include "generate/step.hpp"
#include "graph/composites/attention.hpp"
#include "graph/composites/shapes.hpp"

namespace pumice::generate {
namespace {

// Writes `entries` [rows, heads, length, head size] into a layer's keys or values.
Value write_entries(Value pool, Value places, Value entries) {
  return scatter(pool, along_axis(flat(places), 1, 3), merge_axes(swap_axes(entries, 0, 1), 1, 3), 1);
}

// Each row's keys or values in their order, [rows, heads, pages * kPageTokens, head size].
Value read_pages(Value pool, Value table) {
  const Value pages = split_axis(pool, 1, {floor_div(pool.size(1), kPageTokens), kPageTokens});
  return merge_axes(swap_axes(gather(pages, table, 1, op::Gather::Bounds::kClamped), 0, 1), 2, 4);
}

}  // namespace

std::shared_ptr<const Source> source_with_states(std::vector<TensorInfo> inputs, std::vector<TensorInfo> outputs,
                                                 std::span<const TensorInfo> states, BuildGraph build) {
  for (const TensorInfo& state : states) {
    inputs.push_back(state);
    outputs.push_back({std::string(kNext) + state.name, state.dtype, state.shape});
  }
  return make_source(std::move(inputs), std::move(outputs), std::move(build));
}

std::vector<TensorInfo> cache_states(const Decoder& decoder, const Stage& stage, const Limits& limits) {
  const auto& shape = decoder.hyperparameters();
  const Dimensions pool{shape.shared_heads, limits.pages * kPageTokens, shape.head_size};
  std::vector<TensorInfo> states;
  for (int layer = stage.first_layer; layer < stage.end_layer; ++layer) {
    states.push_back({fmt::format("keys.{}", layer), decoder.cache_dtype(), pool});
    states.push_back({fmt::format("values.{}", layer), decoder.cache_dtype(), pool});
  }
  return states;
}

TensorInfo slots_state(const Limits& limits) { return {"slots", DType::kI32, Dimensions{limits.streams}}; }

// A slot may hold kNoToken. Its stream fails, but has one more step in flight.
Value resolve_tokens(Value tokens, Value slots) {
  return select(tokens >= 0, tokens, maximum(gather(slots, -1 - tokens, 0, op::Gather::Bounds::kClamped), 0));
}

std::shared_ptr<const Source> layers_source(const std::shared_ptr<const Decoder>& decoder, const Stage& stage,
                                            const Limits& limits, bool is_chunk) {
  const auto& shape = decoder->hyperparameters();
  const int first = stage.first_layer, end = stage.end_layer;
  const bool is_first = first == 0, is_last = end == shape.layers;
  const bool reads_slots = is_first && is_last && !is_chunk;
  const Dimension rows = is_chunk ? Dimension(1) : "rows", length = is_chunk ? "length" : Dimension(1);

  const TensorInfo hidden{"hidden", DType::kF32, Dimensions{rows, length, shape.hidden}};
  const TensorInfo logits{"logits", DType::kF32, Dimensions{rows, shape.vocabulary}};
  std::vector<TensorInfo> inputs;
  for (const char* name : {"tokens", "positions", "places"})
    inputs.push_back({name, DType::kI32, Dimensions{rows, length}});
  inputs.push_back({"table", DType::kI32, Dimensions{rows, "pages"}});
  if (!is_first) inputs.push_back(hidden);
  std::vector<TensorInfo> states = cache_states(*decoder, stage, limits);
  if (reads_slots) states.push_back(slots_state(limits));
  // The host's matmuls sort rows by expert as they run, and so need not multiply the padding of tiles.
  const ExpertRows expert_rows =
      hal_of(stage.device)->target().has_host_memory ? ExpertRows::kOneEach : ExpertRows::kTiled;

  const auto build = [=, state_count = std::ssize(states)](Builder& /*builder*/, const std::vector<Value>& given) {
    const Value tokens = given[0], positions = given[1], places = given[2], table = given[3];
    std::vector<Value> results(given.end() - state_count, given.end());
    const auto attend = [&](int layer, Value q, Value k, Value v, AttentionOptions options) {
      const auto pools = results.begin() + ptrdiff_t{2} * (layer - first);
      pools[0] = write_entries(pools[0], places, k);
      pools[1] = write_entries(pools[1], places, v);
      options.offsets = along_axis(take(positions, 1, 0), 0, 4);
      return attention(q, read_pages(pools[0], table), read_pages(pools[1], table), options);
    };
    Value x = is_first ? decoder->embed(reads_slots ? resolve_tokens(tokens, results.back()) : tokens) : given[4];
    x = decoder->layers(x, positions, first, end, attend, limits.context, expert_rows);
    if (is_last) x = decoder->logits(take(x, 1, x.size(1) - 1));
    results.insert(results.begin(), x);
    return results;
  };
  return source_with_states(std::move(inputs), {is_last ? logits : hidden}, states, build);
}

std::vector<TensorInfo> with_spare_pages(std::vector<TensorInfo> cache) {
  for (TensorInfo spare : std::vector(cache)) {
    spare.name += ".spare";
    spare.shape.value()[1] = kPageTokens;
    cache.push_back(std::move(spare));
  }
  return cache;
}

std::shared_ptr<const Source> page_move_source(std::span<const TensorInfo> states, bool is_to_spare) {
  const auto build = [=](Builder& builder, const std::vector<Value>& given) {
    const Value places = given[0] * kPageTokens + builder.iota(kPageTokens);
    std::vector<Value> results(given.begin() + 1, given.end());
    for (size_t index = 0; index < results.size() / 2; ++index) {
      Value& pool = results[index];
      Value& spare = results[index + results.size() / 2];
      if (is_to_spare) {
        spare = gather(pool, places, 1, op::Gather::Bounds::kClamped);
      } else {
        pool = scatter(pool, along_axis(places, 1, 3), spare, 1);
      }
    }
    return results;
  };
  return source_with_states({{"page", DType::kI32, Dimensions{}}}, {}, states, build);
}

}  // namespace pumice::generate
