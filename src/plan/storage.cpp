// Precision: chooses the float type that each tensor is stored in.
#include "plan/storage.hpp"

#include <algorithm>
#include <utility>

#include "plan/quantized_rows.hpp"

namespace pumice::plan {
namespace {

// A smaller table saves too little memory to be worth any accuracy.
constexpr int64_t kMinNarrowedTableElements = int64_t{1} << 16;

bool is_internal(const Tensor& tensor) {
  return tensor.role == Tensor::Role::kTemporary || tensor.role == Tensor::Role::kWeight;
}

void narrow(Tensor& tensor, DType dtype = DType::kF16, DType from = DType::kF32) {
  if (!is_internal(tensor) || tensor.dtype != from) return;
  tensor.dtype = dtype;
  tensor.saturates = true;
}

void narrow_operands(Plan& plan, const Step& step, const Target& target) {
  if (step.anchor) {
    constexpr size_t kAttentionBias = 3;
    // Fragments of bf16 serve only where the left operand is of that type too.
    const bool keeps_bf16 =
        target.has_bf16_fragments && plan.tensors[step.anchor->operands[0].tensor].dtype == DType::kBF16;
    for (size_t i = 0; i < std::min(step.anchor->operands.size(), kAttentionBias); ++i) {
      Tensor& operand = plan.tensors[step.anchor->operands[i].tensor];
      narrow(operand);
      // It would otherwise miss the matrix hardware.
      if (target.fragment && !keeps_bf16) narrow(operand, DType::kF16, DType::kBF16);
    }
  }
  for (const Instruction& instruction : step.body) {
    const auto* lookup = instruction.as<body::Lookup>();
    if (!lookup) continue;
    Tensor& table = plan.tensors[lookup->from.tensor];
    if (table.role == Tensor::Role::kWeight && table.elements.constant() >= kMinNarrowedTableElements) narrow(table);
  }
}

// The CPU's GEMMs widen such weights as they read them, or multiply bf16 as it is.
void narrow_matmul_weights(Plan& plan, const Step& step, DType dtype) {
  if (!step.anchor) return;
  const bool is_convolution = std::holds_alternative<op::Convolution>(step.anchor->op);
  if (!std::holds_alternative<op::MatMul>(step.anchor->op) && !(is_convolution && dtype == DType::kBF16)) return;
  Tensor& weights = plan.tensors[step.anchor->operands[1].tensor];
  if (weights.literal) narrow(weights, dtype);
}

// Kernels only move the elements of a small type, and so take them for bytes.
void store_small_types_as_bytes(Plan& plan) {
  for (Tensor& tensor : plan.tensors) {
    if (!is_small(tensor.dtype)) continue;
    tensor.dtype = DType::kU8;
    if (const std::optional<Literal>& small = tensor.literal)
      tensor.literal = Literal(DType::kU8, small->shape(), {small->bytes().begin(), small->bytes().end()});
  }
  for (Segment& segment : plan.segments) {
    for (Step& step : segment) {
      for (auto& [kind, dtype] : step.body) {
        if (!is_small(dtype)) continue;
        dtype = DType::kU8;
        if (auto* immediate = std::get_if<body::Immediate>(&kind))
          immediate->value = Scalar::of_integer(dtype, static_cast<int64_t>(immediate->value.bits()));
      }
    }
  }
}

}  // namespace

void choose_storage(Plan& plan, Precision precision, const Target& target) {
  store_small_types_as_bytes(plan);
  plan.may_round_activations = precision != Precision::kF32;
  if (!target.fast_paths.packing) pack_quantized_weights(plan, [](const auto&...) { return std::nullopt; });
  const bool narrows_only_weights = target.gathers_f32_panels;
  if (narrows_only_weights && !target.fast_paths.packing) precision = Precision::kF32;
  if (precision == Precision::kF32 || narrows_only_weights || !target.storage_16bit) {
    for (Tensor& tensor : plan.tensors) {
      if (is_internal(tensor)) tensor.dtype = arithmetic_type(tensor.dtype);
    }
  }
  std::vector<TensorId> exact;  // the operands of a standalone primitive stay wide, though a matmul may share them
  for (const Segment& segment : plan.segments) {
    for (const Step& step : segment) {
      if (step.standalone && !std::holds_alternative<op::Concat>(step.standalone->op))
        std::ranges::copy(step.reads(), std::back_inserter(exact));
      if (precision == Precision::kF16 && narrows_only_weights) {
        narrow_matmul_weights(plan, step, DType::kF16);
      } else if (precision == Precision::kF16 && target.storage_16bit) {
        narrow_operands(plan, step, target);
      } else if (precision == Precision::kBF16 && target.instruction_set == InstructionSet::kAvx512Bf16) {
        narrow_matmul_weights(plan, step, DType::kBF16);
      }
    }
  }
  for (const TensorId id : exact) {
    if (std::exchange(plan.tensors[id].saturates, false)) plan.tensors[id].dtype = DType::kF32;
  }
}

}  // namespace pumice::plan
