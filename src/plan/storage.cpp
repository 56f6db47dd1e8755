// Precision: chooses the float type that each tensor is stored in.
#include "plan/storage.hpp"

namespace pumice::plan {
namespace {

// A smaller table saves too little memory to be worth any accuracy.
constexpr int64_t kMinNarrowedTableElements = int64_t{1} << 16;

bool is_internal(const Tensor& tensor) {
  return tensor.role == Tensor::Role::kTemporary || tensor.role == Tensor::Role::kWeight;
}

void narrow(Tensor& tensor) {
  if (!is_internal(tensor) || tensor.dtype != DType::kF32) return;
  tensor.dtype = DType::kF16;
  tensor.saturates = true;
}

void narrow_operands(Plan& plan, const Step& step) {
  if (step.anchor) {
    constexpr size_t kAttentionBias = 3;
    for (size_t i = 0; i < std::min(step.anchor->operands.size(), kAttentionBias); ++i) {
      narrow(plan.tensors[step.anchor->operands[i].tensor]);
    }
  }
  for (const Instruction& instruction : step.body) {
    const auto* lookup = instruction.as<body::Lookup>();
    if (!lookup) continue;
    Tensor& table = plan.tensors[lookup->from.tensor];
    if (table.role == Tensor::Role::kWeight && table.elements.constant() >= kMinNarrowedTableElements) narrow(table);
  }
}

}  // namespace

void choose_storage(Plan& plan, Precision precision, const Target& target) {
  const bool gains_from_16_bits = target.kind != Target::Kind::kCpu && target.storage_16bit;
  if (precision == Precision::kF32 || !gains_from_16_bits) {
    for (Tensor& tensor : plan.tensors) {
      if (is_internal(tensor)) tensor.dtype = arithmetic_type(tensor.dtype);
    }
  } else if (precision == Precision::kF16) {
    for (const Segment& segment : plan.segments) {
      for (const Step& step : segment) narrow_operands(plan, step);
    }
  }
}

}  // namespace pumice::plan
