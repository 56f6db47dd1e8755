// Routines: steps made ready to run for one set of sizes, and what they are made from.
#include "cpu/routine.hpp"

#include "base/check.hpp"

namespace pumice::cpu {

int64_t Specializer::value(const Size& size) {
  if (size.is_constant()) return size.constant();
  for (const auto& [known, value] : assumptions_) {
    if (known == size) return value;
  }
  return assumptions_.emplace_back(size, size.evaluate(symbols_)).second;
}

size_t Specializer::binding(plan::TensorId id) const {
  const auto found = std::ranges::find(bound_, id);
  ensure(found != bound_.end(), "a step uses a tensor that is not bound");
  return found - bound_.begin();
}

View Specializer::view(const plan::Layout& layout) {
  View result = {.offset = value(layout.offset)};
  for (const plan::AxisLayout& digits : layout.axes) {
    AxisMap& axis = result.axes.emplace_back();
    for (const plan::Digit& digit : digits) axis.append(value(digit.extent), value(digit.stride));
  }
  return result;
}

View Specializer::view(const plan::Access& access) {
  View result = view(access.layout);
  result.binding = binding(access.tensor);
  result.dtype = tensor(access.tensor).dtype;
  return result;
}

}  // namespace pumice::cpu
