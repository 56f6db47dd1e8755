// Attention as training needs it, by recomputation, as in FlashAttention's backward pass. With the weights P, the
// gradient G of the result O, and the mask M that dropout draws:
//
//   O = (P M) V      dV = (P M)^T G      dS = P (M (G V^T) - sum(G O))      dQ = dS K      dK = dS^T Q
//
// Each of the four matmuls is one op::AttentionMatMul. That computes the scores four times over, but no two workgroups
// add to one result, so every run gives one answer.
#include "graph/composites/attention_training.hpp"

#include <cmath>
#include <utility>

#include "base/check.hpp"
#include "graph/attention_matmul.hpp"
#include "graph/composites/math.hpp"
#include "graph/composites/random.hpp"
#include "graph/composites/shapes.hpp"

namespace pumice {
namespace {

using Operands = AttentionMatMulOperands<Value>;
constexpr int64_t kUnbounded = op::Attention::kUnbounded;

Value transposed(Value x) { return swap_axes(x, -1, -2); }

// The scale stands apart, since f64 needs more of its digits than the attribute has.
Value spell_out_weights(const op::AttentionMatMul& op, double scale, const Operands& in) {
  Value scores = matmul(widen(in.a), transposed(widen(in.b))) * scale;
  if (in.bias) scores = scores + *in.bias;
  const auto dropped = [&](Value x) {
    if (!in.row_seeds) return x;
    Value hash = *in.row_seeds + *in.column_seeds;
    for (const auto [shift, factor] : kDropoutHash) hash = (hash ^ binary(ScalarOp::kShiftRight, hash, shift)) * factor;
    return select(hash < dropout_threshold(op), 0, x);
  };
  Value weights = exp(scores - in.maxima) * in.factors;
  weights = in.c ? weights * (dropped(matmul(widen(*in.c), transposed(widen(*in.d)))) - *in.deltas) : dropped(weights);

  const Value ahead = positions(weights, -1) - positions(weights, -2);
  if (op.columns_before != kUnbounded) weights = select(ahead < -static_cast<double>(op.columns_before), 0, weights);
  if (op.columns_after != kUnbounded) weights = select(ahead > static_cast<double>(op.columns_after), 0, weights);
  return weights;
}

Value spell_out(const op::AttentionMatMul& op, double scale, const Operands& in) {
  return matmul(spell_out_weights(op, scale, in), widen(in.right));
}

// Sums the gradients of the query heads that share a head of `shared`.
Value sum_shared_heads(Value x, Value shared) {
  if (x.rank() < 3 || x.size(-3) == shared.size(-3)) return x;
  const Value split = split_axis(x, -3, {shared.size(-3), floor_div(x.size(-3), shared.size(-3))});
  return reshape(reduce(ScalarOp::kAdd, split, {-3}), shared.shape());
}

}  // namespace

// A matrix of queries by keys, or its transpose, that is only ever multiplied.
class TrainedAttention::Weights {
 public:
  explicit Weights(const TrainedAttention& attention)
      : Weights(attention, attention_statistics(attention.q_, attention.k_, attention.options_)) {}

  /// The gradient of the scores, before the factor that makes up for dropout.
  Weights gradient(Value of_result, Value values, Value deltas) const {
    Weights other = *this;
    other.op_.is_gradient = true;
    other.in_.c = of_result;
    other.in_.d = values;
    other.in_.deltas = as_matrix(deltas);
    return other;
  }

  Weights transpose() const {
    Weights other = *this;
    Operands& in = other.in_;
    std::swap(other.op_.columns_before, other.op_.columns_after);
    std::swap(in.a, in.b);
    std::swap(in.c, in.d);
    std::swap(in.row_seeds, in.column_seeds);
    for (Value* matrix : {&in.maxima, &in.factors}) *matrix = transposed(*matrix);
    for (std::optional<Value>* matrix : {&in.deltas, &in.bias, &in.row_seeds, &in.column_seeds}) {
      if (*matrix) *matrix = transposed(**matrix);
    }
    return other;
  }

  Value operator*(Value right) const {
    Operands in = in_;
    in.right = right;
    return is_fusable_ ? right.builder().add(op_, in.list()) : spell_out(op_, scale_, in);
  }

  Value stored() const { return spell_out_weights(op_, scale_, in_); }

 private:
  Weights(const TrainedAttention& attention, const AttentionStatistics& statistics)
      : shape_(joined(sizes_between(attention.q_, 0, attention.q_.rank() - 1), {attention.k_.size(-2)})),
        scale_(*attention.options_.scale),
        is_fusable_(is_fusable_attention(attention.q_, attention.k_, attention.v_)),
        op_{.scale = static_cast<float>(scale_),
            .dropout = static_cast<float>(attention.dropout_),
            .columns_after = attention.options_.keys_after.value_or(kUnbounded),
            .has_bias = attention.options_.bias.has_value()},
        in_{.a = attention.q_,
            .b = for_each_query_head(attention.k_, attention.q_),
            .right = attention.v_,
            .maxima = as_matrix(statistics.maxima),
            .factors = as_matrix(statistics.factors)} {
    if (op_.has_bias) in_.bias = as_matrix(cast(*attention.options_.bias, in_.maxima.dtype()));
    if (op_.dropout > 0) {
      in_.row_seeds = as_matrix(*attention.query_seeds_);
      in_.column_seeds = as_matrix(*attention.key_seeds_);
    }
  }

  Value as_matrix(Value x) const { return broadcast_to(x, shape_); }

  Shape shape_;
  double scale_;
  bool is_fusable_;
  op::AttentionMatMul op_;
  Operands in_;
};

TrainedAttention::TrainedAttention(Value q, Value k, Value v, std::optional<double> scale, bool is_causal,
                                   std::optional<Value> bias)
    : q_(q), k_(k), v_(v), options_{.scale = scale, .bias = bias, .zero_masked_rows = true} {
  conform_attention_operands(q_, k_, v_);
  if (!scale) options_.scale = 1 / std::sqrt(std::max<int64_t>(1, Builder::require_static(q_.size(-1))));
  if (is_causal) options_.keys_after = 0;
}

void TrainedAttention::drop_out(double probability, Value first_seed, Value second_seed) {
  require<ModelError>(probability >= 0 && probability <= 1, "a dropout of {} is not a probability", probability);
  dropout_ = probability;
  const Words key = {cast(first_seed, DType::kU32), cast(second_seed, DType::kU32)};
  const auto draw = [&](const Size& rows, const Size& columns, int stream) {
    const Shape shape = joined(sizes_between(q_, 0, q_.rank() - 2), {rows, columns});
    return random_words(key, shape, q_.builder().scalar(DType::kU32, stream))[0];
  };
  query_seeds_ = draw(q_.size(-2), 1, 0);
  key_seeds_ = draw(1, k_.size(-2), 1);
}

Value TrainedAttention::result() const {
  if (dropout_ == 0) return attention(q_, k_, v_, options_);
  return cast(Weights(*this) * for_each_query_head(v_, q_) * dropout_gain(), q_.dtype());
}

Value TrainedAttention::log_sums() const {
  const auto [maxima, factors] = attention_statistics(q_, k_, options_);
  return select(equal(factors, 0), 0, maxima - log(factors));
}

TrainedAttention::Gradients TrainedAttention::gradients(Value gradient, Value result) const {
  gradient = cast(gradient, q_.dtype());
  const Value deltas = reduce(ScalarOp::kAdd, widen(gradient) * widen(result), {-1}) * (1 - dropout_);
  const Weights weights(*this);
  const Weights of_scores = weights.gradient(gradient, for_each_query_head(v_, q_), deltas);
  const double factor = *options_.scale * dropout_gain();
  return {.of_queries = of_scores * for_each_query_head(k_, q_) * factor,
          .of_keys = sum_shared_heads(of_scores.transpose() * q_ * factor, k_),
          .of_values = sum_shared_heads(weights.transpose() * gradient * dropout_gain(), v_),
          .of_scores = of_scores.stored() * dropout_gain()};
}

Value expand_attention(const op::AttentionMatMul& matmul, std::span<const Value> operands) {
  return spell_out(matmul, matmul.scale, Operands::of(matmul, operands));
}

}  // namespace pumice
