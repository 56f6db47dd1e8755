// Lays constant weights out as the GPU's kernels read them fastest.
#include "gpu/packing.hpp"

#include <algorithm>
#include <map>
#include <numeric>
#include <ranges>
#include <set>

#include "base/parallel.hpp"
#include "gpu/code_order.hpp"
#include "gpu/kernels/kernels.hpp"
#include "gpu/kernels/tiles.hpp"
#include "plan/quantized_rows.hpp"
#include "plan/relayout.hpp"

namespace pumice::gpu {
namespace {

using plan::Access;
using plan::Layout;

// The layout that is wanted for a weight, and the elements that it spans.
struct Packing {
  Layout layout;
  Size elements;
};

// For [batch, K..., outputs].
Packing in_lines(const Shape& shape, int64_t unit) {
  const Shape k_axes(shape.begin() + 1, shape.end() - 1);
  const Size line = round_up(element_count(k_axes).constant(), unit);
  Layout layout = Layout::strided({shape.front(), shape.back()}, {shape.back() * line, line});
  std::ranges::copy(Layout::dense(k_axes).axes, std::inserter(layout.axes, layout.axes.end() - 1));
  return {layout, shape.front() * shape.back() * line};
}

// The K of a weight panel: what a lane group of the register GEMM loads of a line at a time. That is half a cache line.
// The hardware serves eight threads, or two lane groups, at once only if they read the same cache line.
constexpr int64_t kPanelK = 32;

// For [batch, K..., kPanelK, outputs]. A panel holds the same kPanelK elements of every line, side by side.
Layout in_panels(const Shape& shape) {
  Axes order = axis_range(0, static_cast<int>(shape.size()));
  std::swap(order.end()[-2], order.back());
  return Layout::dense(permuted(shape, order)).transposed(order);
}

void pack_rows(const plan::QuantizedRows& rows, int64_t first, int64_t end, std::span<std::byte> bytes) {
  const plan::BlockFormat& format = rows.block_format();
  const plan::QuantizedOffsets parts(format);
  UnpackedRow row;
  for (int64_t output = first; output < end; ++output) {
    rows.read(output, row);
    const int64_t codes = output * rows.codes_per_row();
    pack_codes({format.bits, format.high_bits}, row.codes, bytes.data() + codes * format.bits / 8,
               bytes.data() + parts.high_bits + codes * format.high_bits / 8);
    const auto put = [&](int64_t start, std::span<const std::byte> part) {
      std::ranges::copy(part, bytes.subspan(start + output * part.size()).begin());
    };
    put(parts.scales, row.scales);
    put(parts.zero_points, row.zero_points);
    put(parts.factors, std::as_bytes(std::span(row.factors)));
  }
}

plan::Tensor quantized_tensor(const plan::QuantizedRows& rows) {
  // Each weight has a thread of its own. A language model's head needs more, or all the rest would wait for it.
  constexpr int64_t kCodesPerTask = int64_t{1} << 26;
  const plan::BlockFormat& format = rows.block_format();
  const auto fill = [rows](std::span<std::byte> bytes) {
    const int64_t each = ceil_div(kCodesPerTask, rows.codes_per_row());
    run_in_parallel(ceil_div(rows.outputs(), each), [&](size_t task) {
      const int64_t first = static_cast<int64_t>(task) * each;
      pack_rows(rows, first, std::min(first + each, rows.outputs()), bytes);
    });
    rows.release_pages();
  };
  return {.role = plan::Tensor::Role::kWeight,
          .dtype = DType::kU8,
          .elements = plan::QuantizedOffsets(format).end,
          .pack = fill,
          .block_format = format};
}

std::optional<Access> pack_quantized(plan::Plan& plan, const plan::Anchor& anchor, const plan::QuantizedRows& rows) {
  if (is_depthwise(anchor)) return std::nullopt;
  const Layout& given = anchor.operands[1].layout;
  const bool is_matmul = std::holds_alternative<op::MatMul>(anchor.op);
  Shape shape = given.shape();
  shape.insert(shape.erase(shape.begin(), shape.begin() + (is_matmul ? 1 : 0)), 1);
  Layout layout = in_lines(shape, rows.block_format().block).layout;
  if (is_matmul) {
    layout.axes[0] = given.axes[0];
  } else {
    layout.axes.erase(layout.axes.begin());
  }
  return Access{plan.add(quantized_tensor(rows)), layout};
}

std::set<plan::TensorId> find_tables(const plan::Plan& plan) {
  std::set<plan::TensorId> tables;
  for (const plan::Step& step : plan.segments | std::views::join) {
    for (const plan::Instruction& instruction : step.body) {
      if (const auto* lookup = instruction.as<plan::body::Lookup>()) tables.insert(lookup->from.tensor);
    }
  }
  return tables;
}

class Packer {
 public:
  Packer(plan::Plan& plan, const Target& target) : plan_(plan), target_(target) {}

  void pack(plan::Anchor& anchor) {
    const bool is_matmul = std::holds_alternative<op::MatMul>(anchor.op);
    if (!is_matmul && !std::holds_alternative<op::Convolution>(anchor.op)) return;
    Access& weights = anchor.operands[1];
    if (!plan_.tensors[weights.tensor].literal) return;

    // A filter is a batch of one, and so is a matrix that is only repeated.
    Layout from = weights.layout;
    if (!is_matmul) from.axes.emplace(from.axes.begin());
    plan::OperandLookup* lookup = anchor.lookups.empty() ? nullptr : &anchor.lookups.front();
    if (lookup != nullptr) from.axes[0] = {{lookup->extent, lookup->stride}};
    const bool is_one_matrix = from.is_uniform(0);
    if (is_one_matrix) from.axes[0].clear();
    if (!is_packable(from)) return;

    const Shape shape = from.shape();
    const plan::TensorId source = weights.tensor;
    const int64_t unit = std::max(kFragmentTiles.per_chunk(), ChunkReader::longest(plan_.tensors[weights.tensor]));
    const Packing lines =
        is_depthwise(anchor) ? Packing{Layout::dense(shape), element_count(shape)} : in_lines(shape, unit);
    std::optional<Access> panels = is_depthwise(anchor) ? std::nullopt : pack_in_panels(weights.tensor, from);
    if (panels || lines.layout != from || lines.elements != element_count(shape)) {
      Access packed = panels ? std::move(*panels) : Access{packed_tensor(source, from, lines), lines.layout};
      if (!is_matmul) {
        packed.layout.axes.erase(packed.layout.axes.begin());
      } else if (is_one_matrix || lookup != nullptr) {
        if (lookup != nullptr) lookup->stride = packed.layout.stride(0);
        packed.layout.axes[0] = weights.layout.axes[0];
      }
      weights = std::move(packed);
    }
    const bool has_byte_fragments = target_.fragment && target_.byte_fragment;
    if (has_byte_fragments && plan_.tensors[source].dtype == DType::kI8 && is_one_matrix && !is_depthwise(anchor))
      anchor.operands.push_back({column_sums(source, from, lines), Layout::dense({shape.back()})});
  }

 private:
  static bool is_packable(const Layout& layout) {
    const auto is_known = [](const plan::AxisLayout& axis) {
      return axis.empty() || (axis.size() == 1 && axis[0].extent.is_constant() && axis[0].stride.is_constant());
    };
    return layout.offset.is_constant() && std::ranges::all_of(layout.axes, is_known);
  }

  // A model with state probably decodes, and mat-vec reads whole lines. An embedding that also makes the logits is
  // better kept as one copy. Sizes play no part, so that all of a model's compilations share their weights.
  bool suits_panels(plan::TensorId weights) const {
    const DType dtype = plan_.tensors[weights].dtype;
    const bool suits_fragments = dtype == DType::kF16 || (dtype == DType::kBF16 && target_.has_bf16_fragments);
    return target_.fragment && suits_fragments && plan_.states.empty() && !tables_.contains(weights);
  }

  std::optional<Access> pack_in_panels(plan::TensorId source, const Layout& from) {
    Shape shape = from.shape();
    const Size innermost = shape.end()[-2];
    if (!suits_panels(source) || !innermost.is_multiple_of(kPanelK)) return std::nullopt;
    shape.end()[-2] = floor_div(innermost, kPanelK);
    shape.insert(shape.end() - 1, kPanelK);
    const std::optional<Layout> cut = from.reshaped(shape);
    if (!cut) return std::nullopt;
    const Layout layout = in_panels(shape);
    std::vector<size_t> ends(shape.size());
    std::iota(ends.begin(), ends.end(), 1);
    ends.erase(ends.end() - 3);  // which makes one axis of the two again
    return Access{packed_tensor(source, *cut, {layout, element_count(shape)}), layout.merged(ends)};
  }

  plan::TensorId packed_tensor(plan::TensorId source, const Layout& from, const Packing& packing) {
    const auto [entry, is_new] = packed_.try_emplace({source, format_as(from) + format_as(packing.layout)});
    if (is_new) {
      const plan::Tensor original = plan_.tensors[source];
      const auto fill = [original, from, to = packing.layout](std::span<std::byte> bytes) {
        if (!original.literal) return;
        plan::relayout(*original.literal, from, bytes, original.dtype, to);
        original.literal->release_pages();
      };
      plan::Tensor packed{.role = original.role, .dtype = original.dtype, .elements = packing.elements, .pack = fill};
      if (original.literal) packed.origin = plan::Origin::of(*original.literal, entry->first.second);
      entry->second = plan_.add(std::move(packed));
    }
    return entry->second;
  }

  // See Engine::has_column_sums.
  plan::TensorId column_sums(plan::TensorId source, const Layout& from, const Packing& lines) {
    const auto [entry, is_new] = packed_.try_emplace({source, format_as(from)});
    if (!is_new) return entry->second;
    const Size columns = from.shape().back();
    const auto fill = [literal = plan_.tensors[source].literal, from, lines, columns](std::span<std::byte> bytes) {
      if (!literal || columns == 0) return;
      std::vector<int8_t> codes(lines.elements.constant());
      plan::relayout(*literal, from, std::as_writable_bytes(std::span(codes)), DType::kI8, lines.layout);
      const int64_t length = std::ssize(codes) / columns.constant();
      for (int64_t column = 0; column < columns.constant(); ++column) {
        const auto line = codes.begin() + column * length;
        const int64_t sum = std::accumulate(line, line + length, int64_t{0});
        Scalar::of_integer(DType::kI32, sum).store(&bytes[column * sizeof(int32_t)]);
      }
    };
    return entry->second = plan_.add(
               {.role = plan::Tensor::Role::kWeight, .dtype = DType::kI32, .elements = columns, .pack = fill});
  }

  plan::Plan& plan_;
  const Target& target_;
  const std::set<plan::TensorId> tables_ = find_tables(plan_);
  std::map<std::pair<plan::TensorId, std::string>, plan::TensorId> packed_;
};

}  // namespace

void pack_weights(plan::Plan& plan, const Target& target) {
  plan::pack_quantized_weights(plan,
                               [&](const plan::Step&, const plan::Anchor& anchor, const plan::QuantizedRows& rows) {
                                 return pack_quantized(plan, anchor, rows);
                               });
  if (!target.fast_paths.packing) return;
  Packer packer(plan, target);
  for (plan::Segment& segment : plan.segments) {
    for (plan::Step& step : segment) {
      if (step.anchor) packer.pack(*step.anchor);
    }
  }
}

}  // namespace pumice::gpu
