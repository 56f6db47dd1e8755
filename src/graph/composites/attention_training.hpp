// Attention as training needs it: with dropout, and with gradients. Neither stores a matrix of scores.
#pragma once

#include <optional>
#include <span>

#include "graph/composites/attention.hpp"

namespace pumice {

/// The operands are as for `attention`. A causal bound starts at the first key, and a query that sees no key gives
/// zeros.
class TrainedAttention {
 public:
  struct Gradients {
    Value of_queries;
    Value of_keys;
    Value of_values;
    Value of_scores;  ///< [batch..., heads, queries, keys]. Only a bias that is learnt has a use for it.
  };

  TrainedAttention(Value q, Value k, Value v, std::optional<double> scale, bool is_causal, std::optional<Value> bias);

  /// The seeds are integer scalars. The same ones drop the same weights.
  void drop_out(double probability, Value first_seed, Value second_seed);

  Value result() const;
  /// The logarithm of each query's sum of exp(score), as [batch..., heads, queries, 1]. It is 0 if that sees no key.
  Value log_sums() const;
  /// From that of the result. Each has the shape of its operand, if no batch axis of that was broadcast.
  Gradients gradients(Value gradient, Value result) const;

 private:
  class Weights;

  /// What the weights that are kept are multiplied by.
  double dropout_gain() const { return dropout_ < 1 ? 1 / (1 - dropout_) : 0; }

  Value q_, k_, v_;
  AttentionOptions options_;
  double dropout_ = 0;
  std::optional<Value> query_seeds_, key_seeds_;
};

/// What an op::AttentionMatMul with these operands computes, in other primitives.
Value expand_attention(const op::AttentionMatMul& matmul, std::span<const Value> operands);

}  // namespace pumice
