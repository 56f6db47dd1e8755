// A decoder's weights by their roles, taken from a checkpoint's tensors.
#include "formats/language/weights.hpp"

#include <algorithm>

#include "base/activity.hpp"
#include "base/parallel.hpp"
#include "base/timed_phase.hpp"
#include "formats/language/reading.hpp"
#include "graph/composites/gguf_blocks.hpp"

namespace pumice::language {
namespace {

Literal literal_of(const StoredTensor& tensor) {
  const auto& [bytes, owner, backing] = tensor.data;
  if (tensor.floats) return {*tensor.floats, tensor.shape, bytes, owner, backing};
  const int64_t row_bytes = tensor.shape.back() / tensor.blocks->elements * tensor.blocks->bytes;
  return {DType::kU8, {std::ssize(bytes) / row_bytes, row_bytes}, bytes, owner, backing};
}

// A weight that is no view of a file. It is made once all tensors have been checked.
struct Conversion {
  Weight* weight;
  std::vector<StoredTensor> parts;  // in order along its first axis
  const BlockType* quantized;

  Literal convert(const StoredTensor& part) const {
    check_cancelled();
    if (!quantized) return literal_of(part);
    return with_context(fmt::format("{:?}", weight->name),
                        [&] { return quantize_blocks(*quantized, literal_of(part)); });
  }

  void run() const {
    weight->data = convert(parts[0]);
    weight->blocks = quantized ? quantized : parts[0].blocks;
    if (parts.size() == 1) return;
    std::vector<std::byte> joined;
    joined.reserve(parts.size() * weight->data.bytes().size());
    for (size_t index = 0; index < parts.size(); ++index) {
      const Literal part = index == 0 ? weight->data : convert(parts[index]);
      joined.insert(joined.end(), part.bytes().begin(), part.bytes().end());
      part.release_pages();
    }
    std::vector<int64_t> shape = weight->shape;
    if (weight->blocks) shape = {weight->data.shape()[0] * std::ssize(parts), weight->data.shape()[1]};
    weight->data = Literal(weight->data.dtype(), std::move(shape), std::move(joined));
  }
};

class WeightTaker {
 public:
  WeightTaker(Checkpoint& checkpoint, Quantization quantize)
      : model_(checkpoint.configuration), names_(checkpoint.names), tensors_(checkpoint.tensors) {
    if (quantize == Quantization::kNone) return;
    // An error in the head goes straight into a logit, so it keeps 8 bits, with the embedding that it often shares.
    outer_type_ = find_block_type("q8_0");
    inner_type_ = quantize == Quantization::kQ4 ? find_block_type("q4_0") : outer_type_;
  }

  Weights run() && {
    const Hyperparameters& sizes = model_.sizes;
    Weights weights{.all = all_, .layers = {}, .head = {}};
    weights.embedding = matrix(names_.embedding + ".weight", {sizes.vocabulary, sizes.hidden}, outer_type_);
    std::vector<size_t> starts{all_->size()};
    for (const Configuration::Layer& layer : model_.layers) {
      prefix_ = fmt::format("{}{}.", names_.layer, weights.layers.size());
      weights.layers.push_back(take_layer(layer));
      starts.push_back(all_->size());
    }
    prefix_.clear();
    weights.last_norm = norm(names_.last_norm, sizes.hidden);
    const std::string head = names_.head + ".weight";
    const bool is_tied = model_.may_tie_head && !tensors_.has(head);
    weights.head.matrix = is_tied ? weights.embedding : matrix(head, {sizes.vocabulary, sizes.hidden}, outer_type_);
    refuse_rest();

    const TimedPhase phase(inner_type_ ? "quantising weights" : "joining experts");
    run_in_parallel(conversions_.size(), [&](size_t index) { conversions_[index].run(); });
    for (size_t layer = 0; layer < weights.layers.size(); ++layer) {
      for (size_t index = starts[layer]; index < starts[layer + 1]; ++index)
        weights.layers[layer].bytes += (*all_)[index].data.bytes().size();
    }
    return weights;
  }

 private:
  std::string full_name(std::string_view name, std::string_view ending = "") const {
    return fmt::format("{}{}{}", prefix_, name, ending);
  }

  // Several parts are stacked along a new first axis. Rows that are not whole blocks stay floats.
  const Weight* add(std::string name, std::vector<StoredTensor> parts, const BlockType* quantized) {
    const StoredTensor& first = parts[0];
    Weight& weight = all_->emplace_back(Weight{std::move(name), first.shape, literal_of(first), first.blocks});
    if (parts.size() > 1) weight.shape[0] *= std::ssize(parts);
    if (quantized && (first.blocks || first.shape.back() % quantized->elements != 0)) quantized = nullptr;
    if (quantized || parts.size() > 1) conversions_.push_back({&weight, std::move(parts), quantized});
    return &weight;
  }

  const Weight* matrix(const std::string& name, const std::vector<int64_t>& shape, const BlockType* quantized) {
    return add(name, {tensors_.take(name, shape)}, quantized);
  }

  // Vectors are f32, whatever the file holds.
  const Weight* vector(const std::string& name, const StoredTensor& tensor, double offset = 0) {
    if (tensor.floats == DType::kF32 && offset == 0) return add(name, {tensor}, nullptr);
    std::vector<double> values = read_floats(tensor);
    for (double& value : values) value += offset;
    return &all_->emplace_back(Weight{name, tensor.shape, Literal::of_reals(DType::kF32, tensor.shape, values)});
  }

  const Weight* norm(std::string_view name, int64_t size) {
    const std::string whole = full_name(name, ".weight");
    return vector(whole, tensors_.take(whole, {size}), model_.norm_offset);
  }

  // One projection for each of `outputs`, whose rows follow each other in one tensor.
  std::vector<Projection> projections(std::string_view name, const std::vector<int64_t>& outputs, int64_t inputs,
                                      bool may_have_bias) {
    int64_t rows = 0;
    for (const int64_t count : outputs) rows += count;
    const std::string matrix_name = full_name(name, ".weight");
    const std::string bias_name = full_name(name, ".bias");
    const StoredTensor whole = tensors_.take(matrix_name, {rows, inputs});
    std::optional<StoredTensor> bias;
    if (may_have_bias && tensors_.has(bias_name)) bias = tensors_.take(bias_name, {rows});
    require<UnsupportedError>(!bias || bias->floats, "the bias {:?} is quantised", bias_name);

    std::vector<Projection> parts;
    for (int64_t first = 0; const int64_t count : outputs) {
      parts.push_back({add(matrix_name, {whole.part(first, count)}, inner_type_),
                       bias ? vector(bias_name, bias->part(first, count)) : nullptr});
      first += count;
    }
    return parts;
  }

  Projection projection(std::string_view name, int64_t outputs, int64_t inputs, bool may_have_bias) {
    return projections(name, {outputs}, inputs, may_have_bias)[0];
  }

  // transformers saves a tensor for each expert, as "experts.7.up_proj.weight" for the whole "experts.up_proj".
  Projection of_experts(std::string_view name, int64_t outputs, int64_t inputs) {
    const std::string whole = full_name(name);
    const size_t dot = whole.rfind('.');
    const auto name_of = [&](size_t expert) {
      return fmt::format("{}.{}{}.weight", whole.substr(0, dot), expert, whole.substr(dot));
    };
    if (!tensors_.has(name_of(0))) return {matrix(whole, {model_.experts.count, outputs, inputs}, inner_type_)};
    std::vector<StoredTensor> parts;
    while (std::ssize(parts) < model_.experts.count) {
      StoredTensor part = tensors_.take(name_of(parts.size()), {outputs, inputs});
      require<UnsupportedError>(parts.empty() || part.type == parts[0].type, "the experts of {:?} differ in type",
                                whole);
      part.shape.insert(part.shape.begin(), 1);
      parts.push_back(std::move(part));
    }
    return {add(whole, std::move(parts), inner_type_)};
  }

  Mlp take_experts() {
    const int64_t hidden = model_.sizes.hidden;
    const auto& [count, chosen, width, sums_to_one] = model_.experts;
    require<ModelError>(chosen <= count, "each token chooses {} of {} experts", chosen, count);
    if (tensors_.has(full_name(names_.expert_gate_ups)))
      return {
          of_experts(names_.expert_gate_ups, 2 * width, hidden), {}, of_experts(names_.expert_downs, hidden, width)};
    return {of_experts(names_.expert_gates, width, hidden), of_experts(names_.expert_ups, width, hidden),
            of_experts(names_.expert_downs, hidden, width)};
  }

  Mlp take_mlp() {
    const int64_t hidden = model_.sizes.hidden;
    const int64_t width = model_.mlp_width;
    const bool has_bias = model_.biases.mlp;
    const std::vector<Projection> halves = model_.architecture.fuses_projections
                                               ? projections(names_.gate_up, {width, width}, hidden, has_bias)
                                               : std::vector{projection(names_.gate, width, hidden, has_bias),
                                                             projection(names_.up, width, hidden, has_bias)};
    return {halves[0], halves[1], projection(names_.down, hidden, width, has_bias)};
  }

  LayerWeights take_layer(const Configuration::Layer& kind) {
    const Hyperparameters& sizes = model_.sizes;
    const int64_t queries = sizes.heads * sizes.head_size;
    const int64_t keys = sizes.shared_heads * sizes.head_size;
    const bool has_bias = model_.biases.query_key_value;
    LayerWeights layer;
    layer.attention_norm = norm(names_.attention_norm, sizes.hidden);
    const bool is_fused = model_.architecture.fuses_projections && !tensors_.has(full_name(names_.query, ".weight"));
    const std::vector<Projection> parts =
        is_fused ? projections(names_.query_key_value, {queries, keys, keys}, sizes.hidden, has_bias)
                 : std::vector{projection(names_.query, queries, sizes.hidden, has_bias),
                               projection(names_.key, keys, sizes.hidden, has_bias),
                               projection(names_.value, keys, sizes.hidden, has_bias)};
    std::tie(layer.query, layer.key, layer.value) = std::tie(parts[0], parts[1], parts[2]);
    layer.output = projection(names_.output, sizes.hidden, queries, model_.biases.output);
    if (model_.architecture.normalizes_heads) {
      layer.query_norm = norm(names_.query_norm, sizes.head_size);
      layer.key_norm = norm(names_.key_norm, sizes.head_size);
    }
    if (model_.architecture.normalizes_results) {
      layer.attention_result_norm = norm(names_.attention_result_norm, sizes.hidden);
      layer.mlp_result_norm = norm(names_.mlp_result_norm, sizes.hidden);
    }
    layer.mlp_norm = norm(names_.mlp_norm, sizes.hidden);
    // A small error in the router would choose other experts, so it is never quantised.
    if (kind.has_experts)
      layer.router.matrix = matrix(full_name(names_.router, ".weight"), {model_.experts.count, sizes.hidden}, nullptr);
    layer.mlp = kind.has_experts ? take_experts() : take_mlp();
    return layer;
  }

  void refuse_rest() const {
    const int layers = model_.sizes.layers;
    require<ModelError>(!tensors_.has(fmt::format("{}{}.{}.weight", names_.layer, layers, names_.attention_norm)),
                        "its settings say {} layers, but it has the tensors of more", layers);
    if (tensors_.size() == 0) return;
    fail<UnsupportedError>(
        "the tensor {:.200?} has no place in this architecture. pumice.torch.export may take the model",
        tensors_.rest().begin()->first);
  }

  const Configuration& model_;
  const TensorNames& names_;
  TensorTable& tensors_;
  const BlockType* inner_type_ = nullptr;  // what the layers' matrices are quantised to
  const BlockType* outer_type_ = nullptr;  // and the embedding and the head
  std::string prefix_;                     // of the names in the layer at hand
  std::shared_ptr<std::deque<Weight>> all_ = std::make_shared<std::deque<Weight>>();
  std::vector<Conversion> conversions_;
};

}  // namespace

Value Weight::in(Builder& builder) const {
  builder.set_node_name(name.ends_with(".weight") ? name.substr(0, name.rfind('.')) : name);
  return blocks ? block_constant(builder, *blocks, shape, data) : builder.constant(data);
}

Weights take_weights(Checkpoint& checkpoint, Quantization quantize) { return WeightTaker(checkpoint, quantize).run(); }

std::vector<double> read_floats(const StoredTensor& tensor) {
  if (tensor.floats) return literal_of(tensor).reals();
  std::vector<float> elements(count_elements("", tensor.shape));
  dequantize_blocks(*tensor.blocks, tensor.data.bytes, elements);
  return {elements.begin(), elements.end()};
}

}  // namespace pumice::language
