// One stage as a model, whose functions share its weights and its part of the cache.
#include "generate/stage_model.hpp"

#include <fmt/format.h>

#include "base/activity.hpp"
#include "base/system.hpp"
#include "execute/array_storage.hpp"
#include "generate/graphs.hpp"

namespace pumice::generate {
namespace {

// An array that nothing has written, so that it costs no upload, and on the CPU no memory until it is used.
Array blank_array(const Device& device, const TensorInfo& type) {
  std::vector<int64_t> shape;
  for (const Dimension& size : type.shape.value()) shape.push_back(std::get<int64_t>(size));
  const uint64_t bytes = execute::byte_count(type.dtype, shape);
  if (hal_of(device)->target().is_checked)  // whose fresh memory holds NaN
    return asarray(HostView(type.dtype, shape, std::vector(bytes, std::byte{0xFF})), device);
  execute::Lease memory = execute::allocate_array(device, bytes);
  // The first token is written to each head, and would bring in a huge page there.
  if (hal_of(device)->target().has_host_memory) os::prefer_small_pages({memory->mapped(), bytes});
  return execute::make_array(device, type.dtype, std::move(shape), std::move(memory));
}

}  // namespace

StageModel::StageModel(const std::shared_ptr<const Decoder>& decoder, const Stage& stage, const Limits& limits) {
  const auto& shape = decoder->hyperparameters();
  const Target& target = hal_of(stage.device)->target();
  const std::vector<TensorInfo> cache = with_spare_pages(cache_states(*decoder, stage, limits));
  const LoadOptions common{
      .device = stage.device, .precision = decoder->precision(), .state = {{std::string(kNext) + "*", "*"}}};
  const auto functions = std::make_shared<model::Functions>(
      Bundle{.functions = {{"page to spare", page_move_source(cache, true)}}, .files = decoder->files()}, common);

  std::vector<Callable*> added;
  const auto add = [&](Callable& place, std::shared_ptr<const Source> source, const LoadOptions& options) {
    functions->add({fmt::format("function {}", added.size()), std::move(source)}, options);
    added.push_back(&place);
  };
  add(spare_to_page_, page_move_source(cache, false), common);
  LoadOptions for_chunks = common;
  for_chunks.max_dims = {{"length", limits.chunk}, {"pages", limits.table_width()}};
  add(chunk_, layers_source(decoder, stage, limits, true), for_chunks);

  const std::shared_ptr<const Source> batch = layers_source(decoder, stage, limits, false);
  const bool has_fixed_rows = limits.pads_batches && target.compiles_kernels;
  for (int64_t rows = has_fixed_rows ? 1 : limits.max_rows(); rows <= limits.max_rows(); rows *= 2) {
    RowFunctions& those = by_rows_[rows];
    LoadOptions options = common;
    (has_fixed_rows ? options.dims : options.max_dims)["rows"] = rows;
    if (stage.end_layer == shape.layers) {
      const TensorInfo slots = slots_state(limits);
      add(those.penalty, penalty_source(shape.vocabulary, slots), options);
      for (const Sampler sampler : samplers_for(target))
        add(those.samplers[sampler], sampler_source(sampler, shape.vocabulary, slots, target), options);
    }
    // The rows' keys are read in place, and never stored. Still, a graph has no tensor that is known to be too large.
    if (rows * limits.table_width() * kPageTokens * shape.shared_heads * shape.head_size <= kMaxElements)
      options.dims["pages"] = limits.table_width();
    add(those.batch, batch, options);
  }

  page_to_spare_ = std::make_shared<model::LoadedModel>(functions, 0);
  for (size_t index = 0; index < added.size(); ++index)
    *added[index] = page_to_spare_->with_function(functions->bundle.functions[index + 1].name);
  const Activity activity({.what = "the cache of keys and values"});
  for (const TensorInfo& state : cache) page_to_spare_->write_state(state.name, blank_array(stage.device, state));
}

uint64_t StageModel::recordings() const {
  ModelStats stats;
  for (const model::LoadedFunction& function : page_to_spare_->functions().loaded) function.cache.count(stats);
  return stats.recordings;
}

}  // namespace pumice::generate
