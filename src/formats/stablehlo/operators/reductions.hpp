// Recognising what a region does to two elements.
#pragma once

#include <optional>

#include "formats/stablehlo/operation_call.hpp"

namespace pumice::stablehlo {

struct Combiner {
  enum class Kind : uint8_t { kOperation, kTakesSecond, kOther };
  Kind kind = Kind::kOther;
  ScalarOp op = ScalarOp::kAdd;  ///< kAdd, kMul, kMin or kMax. Booleans have the last two for "and" and "or".
};

/// What the region does to each of the `parts` alike. Those may be the two of a complex number.
Combiner recognize(const OperationCall& call, size_t region, const Values& parts);

}  // namespace pumice::stablehlo
