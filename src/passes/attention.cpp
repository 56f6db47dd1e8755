// Raises attention from the ways that models spell it: matmul(softmax(matmul(q, k^T) scaled, capped and masked), v).
// A front end whose operator says that it is attention has no need of this: see graph/composites/attention.hpp.
#include "graph/composites/attention.hpp"
#include "graph/composites/attention_training.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "passes/rewriter.hpp"

namespace pumice::passes {
namespace {

bool is_float_cast(Value value) {
  return value.is(ScalarOp::kCast) && arithmetic_type(value.dtype()) == DType::kF32 &&
         arithmetic_type(value.operand(0).dtype()) == DType::kF32;
}

// Looks through changes of float type, and through reshapes that only regroup the rows.
Value strip(Value value) {
  const auto regroups_rows = [](Value x) {
    return x.as<op::Reshape>() && x.rank() >= 2 && x.operand(0).rank() >= 2 && x.size(-1) == x.operand(0).size(-1);
  };
  while (is_float_cast(value) || regroups_rows(value)) value = value.operand(0);
  return value;
}

bool reorders_rows(Value value) {
  const auto* transpose = value.as<op::Transpose>();
  return transpose && transpose->permutation.back() == value.rank() - 1;
}

// Puts the rows of `x` in the order that those transposes, one after the other, put theirs.
Value reordered(Value x, const std::vector<Value>& transposes) {
  for (const Value step : transposes) {
    Shape shape = step.operand(0).shape();
    shape.back() = x.size(-1);
    x = transpose(reshape(x, shape), step.as<op::Transpose>()->permutation);
  }
  return x;
}

// Whether each row stays in its own matrix of the batch, as it does where the heads of a group are spread and gathered.
bool keeps_matrices(Value product, const std::vector<Value>& transposes) {
  if (transposes.empty()) return true;
  if (!is_static(product.shape()) || element_count(product.shape()) == 0) return false;
  Builder& builder = product.builder();
  const Size rows = floor_div(element_count(product.shape()), product.size(-1));
  const Value matrices = reshape(builder.iota(rows) / builder.size_scalar(DType::kI32, product.size(-2)), {rows, 1});
  return std::ranges::is_sorted(builder.require_constant(reordered(matrices, transposes)).integers());
}

// Whether `total` reduces the last axis of `x` by `op`. Reducing an axis of size 1 leaves no node.
bool reduces_rows(Value total, ScalarOp op, Value x) {
  if (x.rank() == 0 || total.rank() != x.rank() ||
      !std::equal(x.shape().begin(), x.shape().end() - 1, total.shape().begin()))
    return false;
  total = strip(total);
  const auto* reduce = total.as<op::Reduce>();
  return reduce && reduce->op == op && reduce->axes == Axes{total.rank() - 1} && strip(total.operand(0)) == strip(x);
}

// The argument of a softmax over the last axis.
std::optional<Value> match_softmax(Value value) {
  if (!value.is(ScalarOp::kDiv)) return std::nullopt;
  const Value exponentials = value.operand(0);
  if (!strip(exponentials).is(ScalarOp::kExp) || !reduces_rows(value.operand(1), ScalarOp::kAdd, exponentials))
    return std::nullopt;
  const Value shifted = strip(strip(exponentials).operand(0));
  if (!shifted.is(ScalarOp::kSub) || !reduces_rows(shifted.operand(1), ScalarOp::kMax, shifted.operand(0)))
    return std::nullopt;
  return shifted.operand(0);
}

// The x of select(x != x, 0, x), which PyTorch wraps around a softmax for rows that are wholly masked.
std::optional<Value> match_nan_to_zero(Value value) {
  if (!value.is(ScalarOp::kSelect)) return std::nullopt;
  const bool is_negated = value.operand(0).is(ScalarOp::kNot);
  const Value test = is_negated ? value.operand(0).operand(0) : value.operand(0);
  const Value x = value.operand(is_negated ? 2 : 1);
  const std::optional<Scalar> fill = uniform_value(value.operand(is_negated ? 1 : 2));
  const bool tests_x = test.is(ScalarOp::kEqual) && test.operand(0) == x && test.operand(1) == x;
  return tests_x && fill && fill->real() == 0 ? std::optional(x) : std::nullopt;
}

struct Scaled {
  Value value;
  double factor = 1;
};

// x * c, c * x or x / c, for a constant number c that kernels can safely apply elsewhere.
std::optional<Scaled> match_scaling(Value value) {
  if (!value.is(ScalarOp::kMul) && !value.is(ScalarOp::kDiv)) return std::nullopt;
  for (size_t side = value.is(ScalarOp::kDiv) ? 1 : 0; side < 2; ++side) {
    const std::optional<Scalar> number = uniform_value(value.operand(side));
    const Value other = value.operand(1 - side);
    if (!number || !std::isnormal(number->real()) || other.shape() != value.shape()) continue;
    return Scaled{other, value.is(ScalarOp::kDiv) ? 1 / number->real() : number->real()};
  }
  return std::nullopt;
}

// Scores in the form that op::Attention gives them. The mask and the bias have the shape of the matched value.
struct Scores {
  Value product;
  double scale = 1;
  double softcap = 0;
  std::optional<Value> mask = {};
  double fill = op::Attention{}.fill;
  std::optional<Value> bias = {};  // in f32
  bool bias_first = false;
  std::vector<Value> transposes = {};  // of the product's rows

  // Applies a view to the mask and the bias.
  void rearrange(const auto& view) {
    if (mask) mask = view(*mask);
    if (bias) bias = view(*bias);
  }

  void multiply(double factor) {
    scale *= factor;
    softcap *= std::abs(factor);
    if (mask) fill *= factor;
    if (bias) bias = *bias * factor;
  }

  void move_bias_last() {
    if (std::exchange(bias_first, false) && mask && bias) bias = select(*mask, *bias, 0);
  }

  void add(Value term) {
    move_bias_last();
    bias = bias ? *bias + term : term;
  }

  // Replaces the scores by `number` where `is_seen` is false.
  void hide(Value is_seen, double number) {
    if (!mask || (fill == number && (bias_first || !bias))) {
      fill = number;
      bias_first = bias.has_value();
    } else {
      move_bias_last();
      if (fill != number) {  // The primitive has one fill, so those that differ move into the bias.
        add(select(*mask, product.builder().scalar(DType::kF32, 0), fill));
        fill = 0;
      }
      if (bias) bias = select(is_seen, *bias, fill == number ? 0 : number);
    }
    mask = mask ? *mask & is_seen : is_seen;
  }
};

std::optional<Scores> match_scores(Value value, int nesting = 0) {
  constexpr int kMaxNesting = 12;
  if (value.as<op::MatMul>()) return Scores{value};
  if (nesting == kMaxNesting) return std::nullopt;
  const auto match_operand = [&](size_t index) {
    return value.operand(index).shape() == value.shape() ? match_scores(value.operand(index), nesting + 1)
                                                         : std::nullopt;
  };

  if (const Value inner = strip(value); inner != value) {
    std::optional<Scores> scores = match_scores(inner, nesting + 1);
    if (scores) scores->rearrange([&](Value x) { return reshape(x, value.shape()); });
    return scores;
  }
  if (reorders_rows(value)) {
    std::optional<Scores> scores = match_scores(value.operand(0), nesting + 1);
    if (scores) scores->transposes.push_back(value);
    if (scores) scores->rearrange([&](Value x) { return reordered(x, {value}); });
    return scores;
  }
  if (const auto* swap = value.as<op::Transpose>(); swap && value.operand(0).as<op::MatMul>()) {  // (k q^T)^T
    if (swap->permutation.back() != value.rank() - 2) return std::nullopt;
    const auto transposed = [&](size_t index) { return swap_axes(value.operand(0).operand(index), -1, -2); };
    const Value product = value.builder().add(op::MatMul{}, {transposed(1), transposed(0)});
    return match_scores(transpose(swap_axes(product, -1, -2), swap->permutation), nesting + 1);
  }
  if (const std::optional<Scaled> scaled = match_scaling(value)) {
    std::optional<Scores> scores = match_scores(scaled->value, nesting + 1);
    if (scores) scores->multiply(scaled->factor);
    return scores;
  }
  if (value.is(ScalarOp::kTanh)) {  // a soft cap of 1, which the scalings around it then change
    std::optional<Scores> scores = match_operand(0);
    if (!scores || scores->mask || scores->bias || scores->softcap > 0) return std::nullopt;
    scores->softcap = 1;
    return scores;
  }
  for (size_t side = 0; value.is(ScalarOp::kAdd) && side < 2; ++side) {
    std::optional<Scores> scores = match_operand(side);
    if (!scores) continue;
    scores->add(broadcast_to(cast(value.operand(1 - side), DType::kF32), value.shape()));
    return scores;
  }
  for (size_t side = 1; value.is(ScalarOp::kSelect) && side < 3; ++side) {
    const std::optional<Scalar> fill = uniform_value(value.operand(3 - side));
    std::optional<Scores> scores = fill && !std::isnan(fill->real()) ? match_operand(side) : std::nullopt;
    if (!scores) continue;
    scores->hide(broadcast_to(side == 1 ? value.operand(0) : ~value.operand(0), value.shape()), fill->real());
    return scores;
  }
  return std::nullopt;
}

// Takes constant factors off q or k, which would otherwise cost the projection's epilogue a digit in 16 bits.
Value unscaled(Value x, double& scale) {
  const std::optional<Scaled> scaled = match_scaling(x);
  if (!scaled) return x;
  scale *= scaled->factor;
  return scaled->value;
}

// The same view of what was widened from `dtype`, or else `x` itself. JAX asks for the scores in f32 that way, and they
// are f32 inside the primitive whatever its operands are.
Value unwidened(Value x, DType dtype) {
  if (x.is(ScalarOp::kCast) && x.dtype() == DType::kF32 && x.operand(0).dtype() == dtype) return x.operand(0);
  if (x.dtype() == dtype || !is_view(x.node().primitive)) return x;
  const Value source = unwidened(x.operand(0), dtype);
  return source.dtype() == dtype ? x.builder().add(x.node().primitive, {source}) : x;
}

Value raise(Value value) {
  if (!value.as<op::MatMul>()) return value;
  Value weights = strip(value.operand(0));
  std::vector<Value> later;
  for (; reorders_rows(weights); weights = strip(weights.operand(0))) later.insert(later.begin(), weights);
  const std::optional<Value> guarded = match_nan_to_zero(weights);
  if (guarded) weights = strip(*guarded);
  const std::optional<Value> logits = match_softmax(weights);
  std::optional<Scores> scores = logits ? match_scores(*logits) : std::nullopt;
  if (!scores || scores->product.size(-2) != value.size(-2)) return value;
  scores->transposes.insert(scores->transposes.end(), later.begin(), later.end());
  if (!keeps_matrices(scores->product, scores->transposes)) return value;

  const Value v = value.operand(1);
  const auto factor = [&](size_t side) {
    return unwidened(unscaled(scores->product.operand(side), scores->scale), v.dtype());
  };
  const Value q = factor(0);
  const Value k = swap_axes(factor(1), -1, -2);
  if (!is_fusable_head_size(q.size(-1)) || !is_fusable_head_size(v.size(-1)) || k.size(-2) == 0 ||
      q.dtype() != v.dtype() || (k.dtype() == DType::kF32 && is_half(v.dtype())))
    return value;

  const auto in_batch = [&](Value matrices, const Size& rows) {
    Shape shape = v.shape();
    shape.back() = matrices.size(-1);
    shape.end()[-2] = rows;
    return reshape(matrices, shape);
  };
  std::vector<Value> operands{in_batch(reordered(q, scores->transposes), q.size(-2)), in_batch(k, k.size(-2)), v};
  scores->rearrange([&](Value x) { return in_batch(reordered(x, later), q.size(-2)); });
  op::Attention attention{.scale = static_cast<float>(scores->scale),
                          .zero_nan_rows = guarded.has_value(),
                          .fill = static_cast<float>(scores->fill),
                          .bias_first = scores->bias_first,
                          .softcap = static_cast<float>(scores->softcap)};
  AttentionExtras<Value>{scores->bias, scores->mask}.append_to(attention, operands);
  return value.builder().add(attention, operands);
}

}  // namespace

Graph raise_attention(Graph graph, const Context& context) {
  return Rewriter(std::move(graph), context, raise_attention).run(raise);
}

Graph lower_attention(Graph graph, const Context& context) {
  return Rewriter(std::move(graph), context, lower_attention).run([](Value value) {
    const auto* attention = value.as<op::Attention>();
    const auto* matmul = value.as<op::AttentionMatMul>();
    if (!attention && !matmul) return value;
    std::vector<Value> operands;
    for (const Ref operand : value.node().operands) operands.emplace_back(value.builder(), operand);
    return attention ? expand_attention(*attention, operands) : expand_attention(*matmul, operands);
  });
}

}  // namespace pumice::passes
