// Telling whether two steps do the same work on different tensors, as those of a model's repeated layers do.
//
// Structures are taken apart in full, so that a new member cannot be forgotten here.
#include "cpu/twins.hpp"

#include <algorithm>
#include <tuple>

namespace pumice::cpu {
namespace {

auto members_of(const plan::BlockFormat& format) {
  const auto& [bits, high_bits, block, blocks, scales, has_minima, superblock, levels, zero_points, zero_point,
               may_exceed_f16, allows_byte_products] = format;
  return std::tuple(bits, high_bits, block, blocks, scales, has_minima, superblock, levels.data(), zero_points,
                    zero_point, may_exceed_f16, allows_byte_products);
}

/// In all that a routine may ask of a tensor. How a weight is packed follows from that and from its step.
bool are_stored_alike(const plan::Tensor& a, const plan::Tensor& b) {
  const bool formats_match = a.block_format && b.block_format
                                 ? members_of(*a.block_format) == members_of(*b.block_format)
                                 : !a.block_format && !b.block_format;
  return a.dtype == b.dtype && a.saturates == b.saturates && !a.pack == !b.pack && formats_match;
}

class TwinTest {
 public:
  TwinTest(const BoundStep& a, const BoundStep& b) : ours_(a.tensors), theirs_(b.tensors) {}

  template <typename T>
  bool operator()(const std::vector<T>& a, const std::vector<T>& b) const {
    return std::equal(a.begin(), a.end(), b.begin(), b.end(), *this);
  }
  template <typename T>
  bool operator()(const std::optional<T>& a, const std::optional<T>& b) const {
    return a && b ? (*this)(*a, *b) : !a && !b;
  }

  bool operator()(const plan::Access& a, const plan::Access& b) const {
    return a.tensor == twin_of(b.tensor) && a.layout == b.layout;
  }

  bool operator()(const plan::Instruction& a, plan::Instruction b) const {
    if (auto* load = std::get_if<plan::body::Load>(&b.kind)) load->from.tensor = twin_of(load->from.tensor);
    if (auto* lookup = std::get_if<plan::body::Lookup>(&b.kind)) {
      lookup->from.tensor = twin_of(lookup->from.tensor);
      if (lookup->fault) lookup->fault = twin_of(*lookup->fault);
    }
    return a == b;
  }

  bool operator()(const plan::Store::Index& a, const plan::Store::Index& b) const {
    const auto& [value, extent, stride, fault] = a;
    return value == b.value && extent == b.extent && stride == b.stride && fault == twin_of(b.fault);
  }

  bool operator()(const plan::Store& a, const plan::Store& b) const {
    const auto& [value, to, once_per_row, index] = a;
    return value == b.value && once_per_row == b.once_per_row && (*this)(to, b.to) && (*this)(index, b.index);
  }

  bool operator()(const plan::OperandLookup& a, const plan::OperandLookup& b) const {
    const auto& [operand, indices, extent, stride] = a;
    return operand == b.operand && extent == b.extent && stride == b.stride && (*this)(indices, b.indices);
  }

  bool operator()(const plan::Anchor& a, const plan::Anchor& b) const {
    const auto& [op, operands, lookups] = a;
    return op == b.op && (*this)(operands, b.operands) && (*this)(lookups, b.lookups);
  }

  bool operator()(const plan::Step& a, const plan::Step& b) const {
    // This back end inlines nothing, and ignores predicates.
    const auto& [name, rows, columns, anchor, body, stores, standalone, inlined, predicate] = a;
    return !standalone && !b.standalone && rows == b.rows && columns == b.columns && (*this)(anchor, b.anchor) &&
           (*this)(body, b.body) && (*this)(stores, b.stores);
  }

 private:
  plan::TensorId twin_of(plan::TensorId id) const { return ours_[std::ranges::find(theirs_, id) - theirs_.begin()]; }

  std::span<const plan::TensorId> ours_, theirs_;
};

}  // namespace

bool are_twins(const plan::Plan& plan, const BoundStep& a, const BoundStep& b) {
  if (a.tensors.size() != b.tensors.size() || a.step.body.size() != b.step.body.size()) return false;
  for (size_t binding = 0; binding < a.tensors.size(); ++binding) {
    // A tensor that is both read and written is bound twice, and a routine uses the first binding for both.
    const auto first_binding = [binding](std::span<const plan::TensorId> tensors) {
      return std::ranges::find(tensors, tensors[binding]) - tensors.begin();
    };
    if (first_binding(a.tensors) != first_binding(b.tensors) ||
        !are_stored_alike(plan.tensors[a.tensors[binding]], plan.tensors[b.tensors[binding]])) {
      return false;
    }
  }
  return TwinTest(a, b)(a.step, b.step);
}

}  // namespace pumice::cpu
