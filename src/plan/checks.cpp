// What all back ends share of the checked mode: poison for fresh tensors, and a bounds-violation flag for each step.
#include "plan/checks.hpp"

#include <fmt/format.h>

#include <bit>
#include <cmath>
#include <ranges>
#include <utility>

#include "base/check.hpp"

namespace pumice::plan {
namespace {

Scalar poison_of(DType dtype) {
  if (dtype == DType::kBool) return Scalar::highest(dtype);
  return is_float(dtype) ? Scalar::of_real(dtype, NAN) : Scalar::of_integer(dtype, 0x5A5A5A5A5A5A5A5A);
}

Step poison_step(const Plan& plan, TensorId id, const std::string& name) {
  const Tensor& tensor = plan.tensors[id];
  return {.name = name,
          .rows = 1,
          .columns = tensor.elements,
          .body = {{body::Immediate{poison_of(tensor.dtype)}, tensor.dtype}},
          .stores = {{0, {id, Layout::dense({1, tensor.elements})}}}};
}

}  // namespace

std::string_view describe_violation(uint8_t flag) {
  switch (static_cast<BoundsViolation>(std::bit_floor(flag))) {
    case BoundsViolation::kSharedRead:
      return "read outside its shared memory";
    case BoundsViolation::kRead:
      return "read outside a tensor";
    case BoundsViolation::kSharedWrite:
      return "wrote outside its shared memory";
    default:
      return "wrote outside a tensor";
  }
}

void add_checks(Plan& plan) {
  std::vector<bool> is_fresh;
  is_fresh.reserve(plan.tensors.size());
  for (const Tensor& tensor : plan.tensors) {
    is_fresh.push_back(tensor.role == Tensor::Role::kTemporary || tensor.role == Tensor::Role::kOutput);
  }
  for (Segment& segment : plan.segments) {
    for (Step& step : std::exchange(segment, {})) {
      for (const TensorId tensor : step.writes()) {
        if (is_fresh[tensor]) segment.push_back(poison_step(plan, tensor, step.name));
        is_fresh[tensor] = false;
      }
      segment.push_back(std::move(step));
    }
    for (const Step& step : segment) plan.add_fault(fmt::format("node {:?}", step.name));
  }
}

// The bounds-violation flags are the last faults, in the order of the steps.
TensorId violation_flag_of(const Plan& plan, const Step& step) {
  size_t first = plan.faults.size();
  for (const Segment& segment : plan.segments | std::views::reverse) {
    first -= segment.size();
    if (std::less_equal()(segment.data(), &step) && std::less()(&step, segment.data() + segment.size()))
      return plan.faults[first + (&step - segment.data())].tensor;
  }
  internal_error("a step is not in its plan");
}

}  // namespace pumice::plan
