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
  bool is_winograd = false;

  int64_t columns() const { return from.shape().back().constant() / groups; }
  int64_t depth() const { return element_count(from.shape()).constant() / (groups * columns()); }
  int64_t packed_depth() const { return is_winograd ? from.extent(2).constant() * kWinogradPoints : depth(); }
  int64_t elements() const { return groups * packed_depth() * round_up(columns(), padding_unit); }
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

std::optional<Packing> choose_packing(const plan::Step& step, const Simd& simd) {
  const plan::Anchor& anchor = *step.anchor;
  Packing packing = {anchor.operands[1].layout, 1, simd.panel_width, simd.lanes};
  if (std::holds_alternative<op::MatMul>(anchor.op)) {
    if (!packing.from.is_uniform(0) || has_few_columns(anchor)) return std::nullopt;
    packing.from.axes.erase(packing.from.axes.begin());
  } else if (const auto* convolution = std::get_if<op::Convolution>(&anchor.op)) {
    const ConvolutionMethod method = choose_method(step, /*has_constant_filter=*/true);
    packing.is_winograd = method == ConvolutionMethod::kWinograd;
    if (method == ConvolutionMethod::kDepthwise) {
      packing.panel_width = step.columns.bounds().high;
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

/// Copies some of the columns to rows of `width`.
void copy_panel(const Literal& literal, const plan::Layout& from, Range columns, int64_t width,
                std::span<float> panel) {
  if (width > columns.count) std::ranges::fill(panel, 0.0f);
  Shape shape = from.shape(), from_strides(shape.size()), to_strides(shape.size(), 1);
  shape.back() = width;
  for (size_t axis = shape.size(); axis-- > 0;) {
    from_strides[axis] = from.stride(axis);
    if (axis > 0) to_strides[axis - 1] = to_strides[axis] * shape[axis];
  }
  shape.back() = columns.count;
  plan::relayout(literal, plan::Layout::strided(shape, from_strides, from.offset + from_strides.back() * columns.begin),
                 std::as_writable_bytes(panel), DType::kF32, plan::Layout::strided(shape, to_strides));
}

void pack_panels(const Literal& literal, const Packing& packing, const Simd& simd, float* packed) {
  const Cuts panels = {packing.columns(), packing.panel_width};
  const int64_t depth = packing.depth();
  std::vector<float> untransformed(packing.is_winograd ? depth * panels.size : 0);
  for (int64_t index = 0; index < packing.groups * panels.count(); ++index) {
    Range columns = panels[index % panels.count()];
    columns.begin += index / panels.count() * panels.extent;
    const int64_t width = round_up(columns.count, packing.padding_unit);
    copy_panel(literal, packing.from, columns, width,
               std::span(packing.is_winograd ? untransformed.data() : packed, depth * width));
    if (packing.is_winograd)
      simd.winograd_filter(packing.from.extent(2).constant() * width, untransformed.data(), packed);
    packed += packing.packed_depth() * width;
  }
}

plan::Tensor packed_tensor(const Literal& literal, const Packing& packing, const Simd& simd) {
  const auto pack = [literal, packing, &simd](std::span<std::byte> bytes) {
    pack_panels(literal, packing, simd, reinterpret_cast<float*>(bytes.data()));
    literal.release_pages();
  };
  return {.role = plan::Tensor::Role::kWeight, .elements = packing.elements(), .pack = pack};
}

}  // namespace

void pack_weights(plan::Plan& plan, const Simd& simd) {
  std::map<plan::TensorId, std::vector<std::pair<Packing, plan::TensorId>>> copies;
  for (plan::Segment& segment : plan.segments) {
    for (plan::Step& step : segment) {
      if (!step.anchor || step.anchor->operands.size() < 2) continue;
      plan::TensorId& tensor = step.anchor->operands[1].tensor;
      if (plan.tensors[tensor].role != plan::Tensor::Role::kWeight || !plan.tensors[tensor].literal) continue;
      const std::optional<Packing> packing = choose_packing(step, simd);
      if (!packing) continue;
      auto& known = copies[tensor];
      auto copy = std::ranges::find(known, *packing, &std::pair<Packing, plan::TensorId>::first);
      if (copy == known.end()) {
        copy = known.emplace(copy, *packing, plan.add(packed_tensor(*plan.tensors[tensor].literal, *packing, simd)));
      }
      tensor = copy->second;
    }
  }
}

}  // namespace pumice::cpu
