// Packing constant weights once, in the order that their kernels read them.
#include "cpu/weights.hpp"

#include <map>

#include "cpu/anchors/anchors.hpp"
#include "plan/relayout.hpp"

namespace pumice::cpu {
namespace {

/// A constant with the axes [depth..., groups * columns], and the panels that it is cut into.
struct Packing {
  plan::Layout from;
  int64_t groups = 1;
  int64_t panel_width = 0;
  int64_t padding_unit = 1;

  int64_t columns() const { return from.shape().back().constant() / groups; }
  int64_t depth() const { return element_count(from.shape()).constant() / (groups * columns()); }
  int64_t elements() const { return groups * depth() * round_up(columns(), padding_unit); }
  bool operator==(const Packing&) const = default;
};

bool is_static(const plan::Layout& layout) {
  const auto is_known = [](const plan::Digit& digit) {
    return digit.extent.is_constant() && digit.stride.is_constant();
  };
  return layout.offset.is_constant() && std::ranges::all_of(layout.axes, [&](const plan::AxisLayout& axis) {
           return std::ranges::all_of(axis, is_known);
         });
}

std::optional<Packing> choose_packing(const plan::Anchor& anchor, const Simd& simd) {
  Packing packing = {anchor.operands[1].layout, 1, simd.panel_width, simd.lanes};
  if (std::holds_alternative<op::MatMul>(anchor.op)) {
    if (!packing.from.is_uniform(0)) return std::nullopt;
    packing.from.axes.erase(packing.from.axes.begin());
  } else if (const auto* convolution = std::get_if<op::Convolution>(&anchor.op)) {
    if (choose_method(anchor) == ConvolutionMethod::kDepthwise) {
      packing.panel_width = convolution->groups;
      packing.padding_unit = 1;
    } else {
      packing.groups = convolution->groups;
    }
  } else {
    return std::nullopt;
  }
  if (!is_static(packing.from) || element_count(packing.from.shape()) == 0) return std::nullopt;
  return packing;
}

void pack_panels(const Literal& literal, const Packing& packing, std::span<std::byte> bytes) {
  const Cuts panels = {packing.columns(), packing.panel_width};
  Shape shape = packing.from.shape(), strides;
  for (size_t axis = 0; axis < shape.size(); ++axis) strides.push_back(packing.from.stride(axis));
  for (int64_t index = 0; index < packing.groups * panels.count(); ++index) {
    const Range columns = panels[index % panels.count()];
    const int64_t width = round_up(columns.count, packing.padding_unit);
    const std::span panel = bytes.first(packing.depth() * width * sizeof(float));
    bytes = bytes.subspan(panel.size());
    if (width > columns.count) std::ranges::fill(panel, std::byte{0});

    shape.back() = width;
    plan::Layout to = plan::Layout::dense(shape);
    shape.back() = columns.count;
    const Size offset = packing.from.offset + strides.back() * (index / panels.count() * panels.extent + columns.begin);
    to.axes.back() = plan::Layout::dense(shape).axes.back();
    plan::relayout(literal, plan::Layout::strided(shape, strides, offset), panel, DType::kF32, to);
  }
}

plan::Tensor packed_tensor(const Literal& literal, const Packing& packing) {
  return {.role = plan::Tensor::Role::kWeight, .elements = packing.elements(), .pack = [=](std::span<std::byte> bytes) {
            pack_panels(literal, packing, bytes);
            literal.release_pages();
          }};
}

}  // namespace

void pack_weights(plan::Plan& plan, const Simd& simd) {
  std::map<plan::TensorId, std::vector<std::pair<Packing, plan::TensorId>>> copies;
  for (plan::Segment& segment : plan.segments) {
    for (plan::Step& step : segment) {
      if (!step.anchor || step.anchor->operands.size() < 2) continue;
      plan::TensorId& tensor = step.anchor->operands[1].tensor;
      if (plan.tensors[tensor].role != plan::Tensor::Role::kWeight || !plan.tensors[tensor].literal) continue;
      const std::optional<Packing> packing = choose_packing(*step.anchor, simd);
      if (!packing) continue;
      auto& known = copies[tensor];
      auto copy = std::ranges::find(known, *packing, &std::pair<Packing, plan::TensorId>::first);
      if (copy == known.end())
        copy = known.emplace(copy, *packing, plan.add(packed_tensor(*plan.tensors[tensor].literal, *packing)));
      tensor = copy->second;
    }
  }
}

}  // namespace pumice::cpu
