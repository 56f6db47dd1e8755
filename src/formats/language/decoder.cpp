// A decoder-only transformer, as functions on the builder.
#include "formats/language/decoder.hpp"

#include <algorithm>

#include "formats/language/open.hpp"
#include "formats/language/reading.hpp"
#include "formats/language/weights.hpp"
#include "graph/composites/experts.hpp"
#include "graph/composites/math.hpp"
#include "graph/composites/normalization.hpp"
#include "graph/composites/ordering.hpp"
#include "graph/composites/shapes.hpp"

namespace pumice::language {
namespace {

Value project(Value x, const Projection& projection) {
  const Value product = matmul(x, swap_axes(projection.matrix->in(x.builder()), 0, 1));
  return projection.bias ? product + projection.bias->in(x.builder()) : product;
}

// The parts of one layer.
struct LayerBuilder {
  const Configuration& model;
  const LayerWeights& weights;
  ExpertRows expert_rows;

  // With no weight, it does nothing.
  static Value normalize(Value x, const Weight* weight, double epsilon) {
    if (!weight) return x;
    const Value scale = weight->in(x.builder());
    return standardize_about_zero(x, {x.rank() - 1}, epsilon).result * scale;
  }
  Value normalize(Value x, const Weight* weight) const { return normalize(x, weight, model.epsilon); }

  Value activate(Value x) const {
    if (model.activation == Activation::kSilu) return x * sigmoid(x);
    return model.activation == Activation::kGelu ? gelu(x) : gelu_tanh(x);
  }

  Value mlp(Value x, const std::function<Value(Value, const Projection&)>& linear) const {
    const auto& [gate, up, down] = weights.mlp;
    const std::vector<Value> halves =
        up.matrix ? std::vector{linear(x, gate), linear(x, up)} : split_evenly(linear(x, gate), -1, 2);
    return linear(activate(halves[0]) * halves[1], down);
  }

  Value mixture_of_experts(Value x) const {
    const Value tokens = merge_axes(x, 0, 2);
    const Value logits = project(tokens, weights.router);
    const Ranked best = top_k(logits, 1, model.experts.chosen, true);
    const Value shares =
        model.experts.weights_sum_to_one ? softmax(best.values, {1}) : exp(best.values - log_sum_exp(logits, {1}));
    const auto apply = [&](Value rows, Value experts) {
      return mlp(rows, [&](Value input, const Projection& projection) {
        return expert_matmul(input, projection.matrix->in(x.builder()), experts);
      });
    };
    const ExpertRows layout = x.size(1) == 1 ? ExpertRows::kOneEach : expert_rows;
    const Value results = apply_chosen_experts(tokens, best.positions, model.experts.count, layout, apply);
    return reshape(reduce(ScalarOp::kAdd, results * unsqueeze(shares, {2}), {1}), x.shape());
  }

  Value self_attention(Value x, const Rotary::Angles& angles, DType cache_dtype,
                       const std::function<Value(Value q, Value k, Value v)>& attend) const {
    const auto narrowed = [&](Value wide) {
      return cache_dtype == DType::kF16 ? cast(clamp(wide, -kLargestF16, kLargestF16), cache_dtype) : wide;
    };
    const auto rotated = [&](const Projection& projection, int64_t heads, const Weight* norm) {
      const Value plain = split_heads(project(x, projection), heads);
      const Value weighted = norm ? plain * norm->in(x.builder()) : plain;
      const Value turned = rotate_pairs(weighted, angles.cosines, angles.sines, model.rotates_neighbours);
      // A norm's factor is the same all over a head, so it may follow the rotation. The two are then one kernel.
      return narrowed(norm ? turned * standardize_about_zero(plain, {3}, model.epsilon).inverse_deviation : turned);
    };
    const Value q = rotated(weights.query, model.sizes.heads, weights.query_norm);
    const Value k = rotated(weights.key, model.sizes.shared_heads, weights.key_norm);
    const Value v = narrowed(split_heads(project(x, weights.value), model.sizes.shared_heads));
    return project(merge_heads(widen(attend(q, k, v))), weights.output);
  }

  Value build(Value x, const Rotary::Angles& angles, DType cache_dtype,
              const std::function<Value(Value q, Value k, Value v)>& attend) const {
    const Value heard = self_attention(normalize(x, weights.attention_norm), angles, cache_dtype, attend);
    x = x + normalize(heard, weights.attention_result_norm);
    const Value normal = normalize(x, weights.mlp_norm);
    const Value mixed = weights.router.matrix ? mixture_of_experts(normal) : mlp(normal, project);
    return x + normalize(mixed, weights.mlp_result_norm);
  }
};

// Matmuls are f32 in the graph, so that no result can overflow. It is kF16 that lets a device keep their operands in 16
// bits, and so use its matrix hardware.
Precision choose_precision(const Weights& weights, Precision asked) {
  const auto is_f32 = [](const Weight& weight) { return weight.data.dtype() == DType::kF32; };
  return asked != Precision::kModel || std::ranges::all_of(*weights.all, is_f32) ? asked : Precision::kF16;
}

bool has_blocks(const Checkpoint& checkpoint) {
  return std::ranges::any_of(checkpoint.tensors.rest(),
                             [](const auto& entry) { return entry.second.blocks != nullptr; });
}

}  // namespace

struct Decoder::Parts {
  Configuration configuration;
  Weights weights;
  Precision precision = Precision::kModel;
  SourceFiles files;
};

std::shared_ptr<const Decoder> Decoder::open(const std::filesystem::path& path, const OpenOptions& options) {
  return open(formats::Storage(main_file(path)), options);
}

std::shared_ptr<const Decoder> Decoder::open(formats::Storage storage, const OpenOptions& options) {
  const std::string context = "cannot load " + storage.description();
  const auto parts = std::make_shared<Parts>();
  parts->files = storage.read([&] {
    Checkpoint checkpoint = with_context(context, [&] {
      return is_config(storage) ? read_transformers_checkpoint(storage) : read_gguf_checkpoint(storage);
    });
    require<InputError>(options.quantize == Quantization::kNone || !has_blocks(checkpoint),
                        "quantize is for a checkpoint of floats, but {} is quantised already", storage.description());
    parts->weights = with_context(context, [&] { return take_weights(checkpoint, options.quantize); });
    parts->configuration = std::move(checkpoint.configuration);
  });
  parts->precision = choose_precision(parts->weights, options.precision);
  return std::make_shared<const Decoder>(Decoder(parts));
}

const Hyperparameters& Decoder::hyperparameters() const { return parts_->configuration.sizes; }
const SourceFiles& Decoder::files() const { return parts_->files; }
Precision Decoder::precision() const { return parts_->precision; }

DType Decoder::cache_dtype() const {
  return precision() == Precision::kModel || precision() == Precision::kF32 ? DType::kF32 : DType::kF16;
}

uint64_t Decoder::embedding_bytes() const { return parts_->weights.embedding->data.bytes().size(); }
uint64_t Decoder::layer_bytes(int layer) const { return parts_->weights.layers.at(layer).bytes; }

uint64_t Decoder::head_bytes() const {
  return parts_->weights.last_norm->data.bytes().size() + parts_->weights.head.matrix->data.bytes().size();
}

std::vector<Literal> Decoder::constants() const {
  std::vector<Literal> constants;
  for (const Weight& weight : *parts_->weights.all) constants.push_back(weight.data);
  return constants;
}

Value Decoder::embed(Value ids) const {
  Builder& builder = ids.builder();
  const Weight& weight = *parts_->weights.embedding;
  Value table = weight.in(builder);
  const DType stored = table.dtype();
  if (is_half(stored)) {  // as bits, since a device that computes in f32 would widen the whole table
    const auto backing = files().holds(weight.data) ? Literal::Backing::kMappedFile : Literal::Backing::kMemory;
    table = builder.constant({DType::kU16, weight.shape, weight.data.bytes(), parts_, backing});
  }
  // A gather would count a negative id from the end.
  const Value checked = select(ids < 0, static_cast<double>(hyperparameters().vocabulary), ids);
  const Value rows = widen(bitcast(gather(table, checked, 0), stored));
  const double scale = parts_->configuration.embedding_scale;
  return scale == 1 ? rows : rows * scale;
}

Value Decoder::layers(Value x, Value positions, int first, int end, const Attend& attend,
                      std::optional<int64_t> context, ExpertRows expert_rows) const {
  const Configuration& model = parts_->configuration;
  x.builder().set_node_name("rotary angles");
  std::vector<Rotary::Angles> angles;
  angles.reserve(model.rotaries.size());
  for (const Rotary& rotary : model.rotaries) angles.push_back(rotary.at(positions, context));

  for (int index = first; index < end; ++index) {
    const Configuration::Layer& layer = model.layers.at(index);
    AttentionOptions options{.scale = model.attention_scale, .keys_after = 0};
    if (layer.window > 0) options.keys_before = layer.window - 1;
    const auto attend_here = [&](Value q, Value k, Value v) {
      q.builder().set_node_name(fmt::format("attention of layer {}", index));
      return attend(index, q, k, v, options);
    };
    const LayerBuilder builder{model, parts_->weights.layers[index], expert_rows};
    x = builder.build(x, angles[layer.rotary], cache_dtype(), attend_here);
  }
  return x;
}

Value Decoder::logits(Value x) const {
  const Configuration& model = parts_->configuration;
  const Weights& weights = parts_->weights;
  const Value logits = project(LayerBuilder::normalize(x, weights.last_norm, model.epsilon), weights.head);
  return model.logit_cap > 0 ? tanh(logits / model.logit_cap) * model.logit_cap : logits;
}

}  // namespace pumice::language
