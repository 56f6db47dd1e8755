// The functions that a recipe can call.
#include <map>

#include "formats/recipe/terms.hpp"
#include "graph/composites/indexing.hpp"
#include "graph/composites/math.hpp"
#include "graph/composites/normalization.hpp"
#include "graph/composites/ordering.hpp"
#include "graph/composites/random.hpp"
#include "graph/composites/scatter.hpp"
#include "graph/composites/shapes.hpp"
#include "graph/composites/special.hpp"
#include "graph/composites/windows.hpp"

namespace pumice::recipe {
namespace {

using Word = std::function<Term(Tables&, const std::vector<Term>&)>;

template <typename... Parameters>
Term invoke(Tables& tables, const std::vector<Term>& terms, const auto& function) {
  ensure(terms.size() == sizeof...(Parameters), "a recipe passes the wrong number of arguments");
  return [&]<size_t... kIndices>(std::index_sequence<kIndices...>) {
    return to_term(tables, function(Reading(tables, terms[kIndices]).template as<std::decay_t<Parameters>>()...));
  }(std::index_sequence_for<Parameters...>());
}

template <typename Result, typename... Parameters>
Word word(Result (*function)(Parameters...)) {
  return [function](Tables& tables, const std::vector<Term>& terms) {
    return invoke<Parameters...>(tables, terms, function);
  };
}

// A function that takes the builder first is given the draft's own.
template <typename Result, typename... Parameters>
Word builder_word(Result (*function)(Builder&, Parameters...)) {
  return [function](Tables& tables, const std::vector<Term>& terms) {
    return invoke<Parameters...>(tables, terms, [&](const auto&... all) { return function(tables.builder, all...); });
  };
}

bool name_nodes(Builder& builder, const std::string& name) {
  builder.set_node_name(name);
  return true;
}

bool require_at_most(Builder& builder, const Size& a, const Size& b, const std::string& complaint) {
  require<ModelError>(builder.assume_at_most(a, b), "{}", complaint);
  return true;
}

Value constant(Builder& builder, const HostView& view) {
  return builder.constant({view.dtype, view.shape, {view.bytes.begin(), view.bytes.end()}});
}

Value integer(Builder& builder, DType dtype, const Size& size) {
  if (!size.is_constant()) return builder.size_scalar(dtype, size);
  return builder.constant(Literal(Scalar::of_integer(dtype, size.constant())));
}

Value clamped_gather(Value data, Value indices, int axis) {
  return gather(data, indices, axis, op::Gather::Bounds::kClamped);
}

std::vector<Value> top(Value x, int axis, const Size& count, bool greatest) {
  const Ranked ranked = top_k(x, axis, count, greatest);
  return {ranked.values, ranked.positions};
}

template <auto kDistribution>
Value draw(Builder& builder, const Shape& shape, std::optional<Value> key, int64_t name) {
  if (key) key = cast(*key, DType::kU32);
  return kDistribution(builder, shape, {.name = static_cast<uint32_t>(name), .key = key});
}

std::map<std::string_view, Word> list_words() {
  using Sizes = const std::vector<Size>&;
  return {
      {"name_nodes", builder_word(name_nodes)},
      {"dtype", word(+[](Value x) { return x.dtype(); })},
      {"shape", word(+[](Value x) { return x.shape(); })},

      {"add_sizes", word(+[](const Size& a, const Size& b) { return a + b; })},
      {"multiply_sizes", word(+[](const Size& a, const Size& b) { return a * b; })},
      {"divide_sizes", word(+[](const Size& a, const Size& b) { return floor_div(a, b); })},
      {"least_size", word(+[](const Size& a, const Size& b) { return min(a, b); })},
      {"greatest_size", word(+[](const Size& a, const Size& b) { return max(a, b); })},
      {"is_at_most", word(is_at_most)},
      {"require_static", word(Builder::require_static)},
      {"require_at_most", builder_word(require_at_most)},
      {"assume_at_most",
       builder_word(+[](Builder& in, const Size& a, const Size& b) { return in.assume_at_most(a, b); })},

      {"parameter", builder_word(+[](Builder& in, DType dtype, Sizes shape) { return in.parameter({dtype, shape}); })},
      {"constant", builder_word(constant)},
      {"real", builder_word(+[](Builder& in, DType dtype, double value) { return in.scalar(dtype, value); })},
      {"integer", builder_word(integer)},
      {"iota", builder_word(+[](Builder& in, const Size& count) { return in.iota(count); })},

      {"reshape", word(reshape)},
      {"transpose", word(transpose)},
      {"broadcast_to", word(broadcast_to)},
      {"slice", word<Value, Value, std::vector<op::Slice::Range>>(slice)},
      {"slice_between", word(slice_between)},
      {"reverse", word(reverse)},
      {"concat", word(concat)},
      {"tile", word(tile)},
      {"dilate", word(dilate)},
      {"pad_or_crop", word<Value, Value, Shape, Shape, Value>(pad_or_crop)},
      {"reflect", word(+[](Value x, int axis, const Size& before, const Size& after) {
         return pad_from_border(x, axis, before, after, Border::kReflect);
       })},
      {"replicate", word(+[](Value x, int axis, const Size& before, const Size& after) {
         return pad_from_border(x, axis, before, after, Border::kEdge);
       })},

      {"gather", word(+[](Value data, Value indices, int axis) { return gather(data, indices, axis); })},
      {"clamped_gather", word(clamped_gather)},
      {"gather_elements", word(gather_elements)},
      {"flat_offsets", word(flat_offsets)},
      {"scatter", word(scatter)},
      {"scatter_along", word(scatter_along)},
      {"scatter_elements", word(scatter_elements)},
      {"accumulate", word(accumulate)},
      {"argsort", word(argsort)},
      {"top_k", word(top)},

      {"elementwise", word(elementwise)},
      {"cast", word(cast)},
      {"bitcast", word(bitcast)},
      {"power", word(+[](Value base, Value exponent) { return power(base, exponent); })},
      {"integer_power", word(integer_power)},
      {"floor_mod", word(floor_mod)},
      {"expm1", word<Value, Value>(expm1)},
      {"log1p", word<Value, Value>(log1p)},
      {"tan", word<Value, Value>(tan)},
      {"asin", word<Value, Value>(asin)},
      {"acos", word<Value, Value>(acos)},
      {"sinh", word<Value, Value>(sinh)},
      {"cosh", word<Value, Value>(cosh)},
      {"asinh", word<Value, Value>(asinh)},
      {"acosh", word<Value, Value>(acosh)},
      {"atanh", word<Value, Value>(atanh)},
      {"erfc", word<Value, Value>(erfc)},
      {"erfinv", word(inverse_erf)},
      {"sigmoid", word(sigmoid)},
      {"gelu", word(gelu)},
      {"gelu_tanh", word(gelu_tanh)},

      {"reduce", word(reduce)},
      {"mean", word(mean)},
      {"log_sum_exp", word(log_sum_exp)},
      {"position_of_extreme", word(position_of_extreme)},
      {"softmax", word(softmax)},
      {"log_softmax", word(log_softmax)},
      {"batch_norm", word(batch_norm)},
      {"matmul", word(matmul)},

      {"convolve", word(convolve)},
      {"convolve_transposed", word(convolve_transposed)},
      {"max_pool", word(max_pool)},
      {"max_pool_offsets", word(max_pool_offsets)},
      {"sum_pool", word(sum_pool)},

      {"random_uniform", builder_word(draw<random_uniform>)},
      {"random_normal", builder_word(draw<random_normal>)},
  };
}

}  // namespace

Draft::Draft(Builder& builder) : tables_(new Tables{.builder = builder}) {}
Draft::~Draft() = default;

Term Draft::call(std::string_view name, const std::vector<Term>& arguments) {
  static const auto* const kWords = new auto(list_words());  // never destroyed, as a thread may build during exit
  const auto found = kWords->find(name);
  ensure(found != kWords->end(), "a recipe calls an unknown function");
  try {
    return found->second(*tables_, arguments);
  } catch (const NeedsSpecialization& needs) {
    tables_->needs = needs;
    fail<UnsupportedError>("{} needs sizes that only a call can tell", name);
  } catch (const ModelError& error) {
    tables_->refusal = error;
    throw;
  }
}

}  // namespace pumice::recipe
