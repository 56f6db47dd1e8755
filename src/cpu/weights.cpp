// Packing constant weights once, in the order that their kernels read them.
#include "cpu/weights.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <numeric>

#include "cpu/anchors/anchors.hpp"
#include "cpu/anchors/panels.hpp"
#include "cpu/quantized_weights.hpp"
#include "plan/relayout.hpp"

namespace pumice::cpu {
namespace {

Panels gemm_panels(const plan::Anchor& anchor, int64_t outputs, const Simd& simd) {
  const auto* convolution = std::get_if<op::Convolution>(&anchor.op);
  const int64_t groups = convolution != nullptr ? convolution->groups : 1;
  return {groups, outputs / groups, simd.panel_width, simd.lanes};
}

/// A constant with the axes [K..., groups * columns], and what it becomes.
struct Packing {
  plan::Layout from;
  Panels panels;
  ConvolutionMethod method = ConvolutionMethod::kGemm;
  DType dtype = DType::kF32;
  /// A matmul may choose among several such constants, which lie this far apart in the source.
  int64_t experts = 1;
  int64_t expert_stride = 0;

  int64_t k() const { return element_count(from.shape()).constant() / (panels.groups * panels.columns); }
  int64_t packed_k() const { return is_half(dtype) ? round_up(k(), kNarrowKUnit) : k(); }
  bool is_winograd() const {
    return method == ConvolutionMethod::kWinograd || method == ConvolutionMethod::kLeanWinograd;
  }
  WinogradFilter winograd() const {
    return {from.extent(2).constant(), panels.columns, method == ConvolutionMethod::kLeanWinograd};
  }
  /// Of each expert.
  int64_t elements() const {
    if (is_winograd()) return winograd().size();
    return panels.padded_columns() * packed_k() + (dtype == DType::kI8 ? panels.count() : 0);
  }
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

/// 16-bit floats stay so, whether the model has them or the precision permits them.
DType choose_dtype(const plan::Tensor& tensor, const Literal& literal, const Simd& simd) {
  const DType dtype = is_half(literal.dtype()) ? literal.dtype() : tensor.dtype;
  return is_half(dtype) && simd.find_half_kernels(dtype) == nullptr ? DType::kF32 : dtype;
}

std::optional<Packing> choose_packing(const plan::Step& step, const plan::Anchor& anchor, DType dtype,
                                      const Simd& simd) {
  Packing packing = {.from = anchor.operands[1].layout};
  if (std::holds_alternative<op::MatMul>(anchor.op)) {
    if (!packing.from.is_uniform(0) || (is_float(dtype) && has_few_columns(anchor))) return std::nullopt;
    packing.from.axes.erase(packing.from.axes.begin());
    if (const plan::OperandLookup* lookup = anchor.lookup_of(1)) {
      if (!lookup->extent.is_constant() || !lookup->stride.is_constant()) return std::nullopt;
      packing.experts = lookup->extent.constant();
      packing.expert_stride = lookup->stride.constant();
    }
  } else if (std::holds_alternative<op::Convolution>(anchor.op)) {
    packing.method = choose_method(step, /*has_constant_floats=*/is_float(dtype));
  } else {
    return std::nullopt;
  }
  if (!is_static(packing.from) || element_count(packing.from.shape()) == 0) return std::nullopt;
  const int64_t outputs = step.columns.constant();
  packing.panels = packing.method == ConvolutionMethod::kDepthwise ? Panels{1, outputs, outputs, 1}
                                                                   : gemm_panels(anchor, outputs, simd);
  if (packing.method == ConvolutionMethod::kGemm) packing.dtype = dtype;
  return packing;
}

/// Copies some of the columns to rows of `width`. The rest of each row is left as it was.
void copy_panel(const Literal& literal, const plan::Layout& from, Range columns, int64_t width, DType dtype,
                std::span<std::byte> panel) {
  Shape shape = from.shape(), from_strides(shape.size()), to_strides(shape.size(), 1);
  shape.back() = width;
  for (size_t axis = shape.size(); axis-- > 0;) {
    from_strides[axis] = from.stride(axis);
    if (axis > 0) to_strides[axis - 1] = to_strides[axis] * shape[axis];
  }
  shape.back() = columns.count;
  plan::relayout(literal, plan::Layout::strided(shape, from_strides, from.offset + from_strides.back() * columns.begin),
                 panel, dtype, plan::Layout::strided(shape, to_strides));
}

std::vector<float> float_panel(const Literal& literal, const plan::Layout& from, Range columns, int64_t width,
                               int64_t k) {
  std::vector<float> panel(k * width);
  copy_panel(literal, from, columns, width, DType::kF32, std::as_writable_bytes(std::span(panel)));
  return panel;
}

void pack_bf16_pairs(std::span<const float> rows, int64_t width, uint32_t* words) {
  const auto rounded = [](float value) -> uint32_t {
    constexpr float kLargest = 0x1.fep127f;
    return f32_to_bf16(std::isfinite(value) ? std::clamp(value, -kLargest, kLargest) : value);
  };
  for (int64_t first = 0; first < std::ssize(rows); first += 2 * width) {
    for (int64_t index = first; index < first + width; ++index)
      *words++ = rounded(rows[index]) | rounded(rows[index + width]) << 16;
  }
}

void pack_in_channel_runs(const Literal& literal, const plan::Layout& filter, Range columns, int64_t width,
                          std::span<std::byte> panel) {
  const Cuts runs = {filter.extent(2).constant(), kWinogradChannels};
  for (int64_t index = 0; index < runs.count(); ++index) {
    plan::Layout run = filter;
    run.offset = run.offset + run.stride(2) * runs[index].begin;
    run.axes[2][0].extent = runs[index].count;
    copy_panel(literal, run, columns, width, DType::kF32,
               panel.subspan(3 * 3 * runs[index].begin * width * sizeof(float)));
  }
}

/// Adds the magnitudes of a panel's weights, which are in runs of channels, to the totals of their channels.
void add_magnitudes(const float* weights, int64_t width, std::span<float> totals) {
  const Cuts runs = {std::ssize(totals), kWinogradChannels};
  for (int64_t run = 0; run < runs.count(); ++run) {
    for (int64_t row = 0; row < 3 * 3 * runs[run].count; ++row, weights += width) {
      totals[runs[run].begin + row % runs[run].count] +=
          std::transform_reduce(weights, weights + width, 0.0f, std::plus(), [](float x) { return std::abs(x); });
    }
  }
}

void pack_winograd(const Literal& literal, const Packing& packing, const Simd& simd, float* packed) {
  const WinogradFilter filter = packing.winograd();
  const std::span gains(packed + filter.gains(), filter.channels);
  packing.panels.for_each([&](Range columns, int64_t width, int64_t before) {
    const int64_t plane = filter.channels * width;
    if (!filter.is_lean) {
      simd.winograd_filter(plane, float_panel(literal, packing.from, columns, width, packing.k()).data(),
                           packed + before * kWinogradPoints * filter.channels, plane);
    }
    const std::span weights(packed + filter.weights() + before * packing.k(), 3 * 3 * plane);
    pack_in_channel_runs(literal, packing.from, columns, width, std::as_writable_bytes(weights));
    add_magnitudes(weights.data(), width, gains);
  });
  // Even a channel with no weight counts a little, so that a value which would overflow the transform is noticed.
  constexpr float kLeastGain = 1e-12f;
  const float largest = std::max(std::ranges::max(gains), std::numeric_limits<float>::min());
  for (float& gain : gains) gain = gain / largest + kLeastGain;
}

void pack_byte_panels(const Literal& literal, const Packing& packing, std::span<std::byte> bytes) {
  const std::span<const plan::AxisLayout> axes = packing.from.axes;
  AxisMap k;
  for (const plan::AxisLayout& axis : axes.first(axes.size() - 1)) {
    for (const auto& [extent, stride] : axis) k.append(extent.constant(), stride.constant());
  }
  const AxisMap outputs(packing.from.shape().back().constant(), packing.from.stride(axes.size() - 1).constant());
  const auto* origin = reinterpret_cast<const int8_t*>(literal.bytes().data()) + packing.from.offset.constant();
  auto is_small = bytes.last(packing.panels.count()).begin();
  packing.panels.for_each([&](Range columns, int64_t width, int64_t before) {
    *is_small++ = std::byte{pack_bytes(origin, k, outputs, {{0, k.extent() / kBytesPerWord}, columns}, width,
                                       reinterpret_cast<int8_t*>(&bytes[before * k.extent()]))};
  });
}

/// Every panel draws on all the rows of a row-major matrix, so a large one is packed a K tile of rows at a time.
Cuts k_tiles_of(const Literal& literal, const Packing& packing) {
  const plan::Layout& from = packing.from;
  const int64_t k = packing.k();
  if (from.axes.size() != 2 || from.stride(0).constant() <= std::abs(from.stride(1).constant())) return {k, k};
  const int64_t row_bytes = from.stride(0).constant() * static_cast<int64_t>(size_of(literal.dtype()));
  return Cuts::even(k, plan::kResidentBytes / row_bytes, kNarrowKUnit);
}

void pack_float_panels(const Literal& literal, const Packing& packing, std::span<std::byte> bytes) {
  const Cuts k_tiles = k_tiles_of(literal, packing);
  int64_t resident_bytes = 0;
  for (int64_t k_tile = 0; k_tile < k_tiles.count(); ++k_tile) {
    const Range rows = k_tiles[k_tile];
    plan::Layout from = packing.from;
    if (k_tiles.count() > 1) {
      from.offset = from.offset + from.stride(0) * rows.begin;
      from.axes[0][0].extent = rows.count;
    }
    packing.panels.for_each([&](Range columns, int64_t width, int64_t before) {
      const auto panel = bytes.subspan((before * packing.packed_k() + rows.begin * width) * size_of(packing.dtype));
      if (packing.dtype == DType::kBF16) {
        pack_bf16_pairs(float_panel(literal, from, columns, width, round_up(rows.count, kNarrowKUnit)), width,
                        reinterpret_cast<uint32_t*>(panel.data()));
      } else {
        copy_panel(literal, from, columns, width, packing.dtype, panel);
      }
      resident_bytes += rows.count * columns.count * static_cast<int64_t>(size_of(literal.dtype()));
      if (resident_bytes < plan::kResidentBytes) return;
      literal.release_pages();
      resident_bytes = 0;
    });
  }
}

plan::Tensor packed_tensor(const Literal& literal, const Packing& packing, const Simd& simd) {
  const auto pack = [literal, packing, &simd](std::span<std::byte> bytes) {
    if (packing.is_winograd()) {
      pack_winograd(literal, packing, simd, reinterpret_cast<float*>(bytes.data()));
    } else if (packing.dtype == DType::kI8) {
      pack_byte_panels(literal, packing, bytes);
    } else {
      const size_t each = packing.elements() * size_of(packing.dtype);
      Packing expert = packing;
      for (int64_t index = 0; index < packing.experts; ++index) {
        expert.from.offset = packing.from.offset + index * packing.expert_stride;
        pack_float_panels(literal, expert, bytes.subspan(index * each, each));
        literal.release_pages();
      }
    }
    literal.release_pages();
  };
  const std::string recipe =
      fmt::format("{} in {} groups by method {}, {} times {} apart", packing.from, packing.panels.groups,
                  static_cast<int>(packing.method), packing.experts, packing.expert_stride);
  return {.role = plan::Tensor::Role::kWeight,
          .dtype = packing.dtype,
          .elements = packing.experts * packing.elements(),
          .pack = pack,
          .origin = plan::Origin::of(literal, recipe)};
}

std::optional<plan::Access> pack_quantized(plan::Plan& plan, const plan::Step& step, const plan::QuantizedRows& rows,
                                           const Target& target) {
  const plan::Anchor& anchor = *step.anchor;
  if (std::holds_alternative<op::Convolution>(anchor.op) &&
      choose_method(step, /*has_constant_floats=*/false) != ConvolutionMethod::kGemm) {
    return std::nullopt;
  }
  Panels panels = gemm_panels(anchor, step.columns.constant(), simd_for(target.instruction_set));
  if (const plan::OperandLookup* lookup = anchor.lookup_of(1)) panels.groups = lookup->extent.constant();
  std::optional<plan::Tensor> tensor = quantized_tensor(rows, panels);
  if (!tensor) return std::nullopt;
  if (tensor->block_format && !target.dots.signed_bytes) tensor->block_format->allows_byte_products = false;
  return plan::Access{plan.add(std::move(*tensor)), anchor.operands[1].layout};
}

void pack_literals(plan::Plan& plan, const Simd& simd, bool allows_winograd) {
  std::map<plan::TensorId, std::vector<std::pair<Packing, plan::TensorId>>> copies;
  for (plan::Segment& segment : plan.segments) {
    for (plan::Step& step : segment) {
      if (!step.anchor || step.anchor->operands.size() < 2) continue;
      plan::TensorId& tensor = step.anchor->operands[1].tensor;
      const plan::Tensor original = plan.tensors[tensor];
      if (original.role != plan::Tensor::Role::kWeight || !original.literal) continue;
      const std::optional<Packing> packing =
          choose_packing(step, *step.anchor, choose_dtype(original, *original.literal, simd), simd);
      if (!packing) continue;
      if (packing->is_winograd() && !allows_winograd) continue;  // the method needs its packed filter
      auto& known = copies[tensor];
      auto copy = std::ranges::find(known, *packing, &std::pair<Packing, plan::TensorId>::first);
      if (copy == known.end()) {
        copy = known.emplace(copy, *packing, plan.add(packed_tensor(*original.literal, *packing, simd)));
        // A weight that the model has in bf16 stays so under f16 precision, which is no leave to round A to bf16.
        plan.tensors.back().saturates = original.saturates && original.dtype == packing->dtype;
      }
      tensor = copy->second;
    }
  }
}

}  // namespace

void pack_weights(plan::Plan& plan, const Target& target) {
  plan::pack_quantized_weights(plan, [&](const plan::Step& step, const plan::Anchor&, const plan::QuantizedRows& rows) {
    return pack_quantized(plan, step, rows, target);
  });
  if (target.fast_paths.packing) pack_literals(plan, simd_for(target.instruction_set), target.fast_paths.winograd);
  // Only GEMMs read 16-bit floats, and only from panels.
  for (plan::Tensor& tensor : plan.tensors) {
    if (tensor.literal) tensor.dtype = arithmetic_type(tensor.dtype);
  }
}

}  // namespace pumice::cpu
