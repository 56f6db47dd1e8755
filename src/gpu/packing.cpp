// Lays constant weights out as the GPU's kernels read them fastest.
#include "gpu/packing.hpp"

#include <algorithm>
#include <map>

#include "gpu/kernels/kernels.hpp"
#include "gpu/kernels/tiles.hpp"
#include "plan/coded_lines.hpp"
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

// For [batch, depth..., outputs].
Packing in_lines(const Shape& shape, int64_t unit) {
  const Shape depth_axes(shape.begin() + 1, shape.end() - 1);
  const Size line = round_up(element_count(depth_axes).constant(), unit);
  Layout layout = Layout::strided({shape.front(), shape.back()}, {shape.back() * line, line});
  std::ranges::copy(Layout::dense(depth_axes).axes, std::inserter(layout.axes, layout.axes.end() - 1));
  return {layout, shape.front() * shape.back() * line};
}

plan::Tensor coded_tensor(const plan::CodedLines& lines) {
  const plan::Coding& coding = lines.coding();
  const plan::CodedParts parts(coding);
  const auto fill = [=](std::span<std::byte> bytes) {
    for (int64_t output = 0, place = 0; output < lines.outputs(); ++output) {
      lines.read_codes(output, bytes.subspan(output * lines.line_bytes(), lines.line_bytes()));
      for (int64_t block = 0; block < lines.blocks_per_line(); ++block, ++place) {
        lines.scale(output, block).store(&bytes[parts.scales + place * size_of(coding.scales)]);
        if (const std::optional<DType> dtype = coding.zero_points) {
          Scalar::of_real(*dtype, lines.zero_point(output, block))
              .store(&bytes[parts.zero_points + place * size_of(*dtype)]);
        }
      }
    }
    lines.release_pages();
  };
  return {
      .role = plan::Tensor::Role::kWeight, .dtype = DType::kU8, .elements = parts.end, .pack = fill, .coding = coding};
}

std::optional<Access> pack_coded(plan::Plan& plan, const plan::Anchor& anchor, const plan::CodedLines& lines) {
  if (is_depthwise(anchor)) return std::nullopt;
  const Layout& given = anchor.operands[1].layout;
  const bool is_matmul = std::holds_alternative<op::MatMul>(anchor.op);
  Shape shape = given.shape();
  shape.insert(shape.erase(shape.begin(), shape.begin() + (is_matmul ? 1 : 0)), 1);
  Layout layout = in_lines(shape, lines.coding().block).layout;
  if (is_matmul) {
    layout.axes[0] = given.axes[0];
  } else {
    layout.axes.erase(layout.axes.begin());
  }
  return Access{plan.add(coded_tensor(lines)), layout};
}

class Packer {
 public:
  explicit Packer(plan::Plan& plan) : plan_(plan) {}

  void pack(plan::Anchor& anchor) {
    const bool is_matmul = std::holds_alternative<op::MatMul>(anchor.op);
    if (!is_matmul && !std::holds_alternative<op::Convolution>(anchor.op)) return;
    Access& weights = anchor.operands[1];
    if (!plan_.tensors[weights.tensor].literal) return;

    // A filter is a batch of one, and so is a matrix that is only repeated.
    Layout from = weights.layout;
    if (!is_matmul) from.axes.emplace(from.axes.begin());
    const bool is_one_matrix = from.is_uniform(0);
    if (is_one_matrix) from.axes[0].clear();
    if (!is_packable(from)) return;

    const Shape shape = from.shape();
    const int64_t unit = std::max(chunk_size(true), ChunkReader::longest(plan_.tensors[weights.tensor]));
    const Packing packing =
        is_depthwise(anchor) ? Packing{Layout::dense(shape), element_count(shape)} : in_lines(shape, unit);
    if (packing.layout == from && packing.elements == element_count(shape)) return;
    Access packed{packed_tensor(weights.tensor, from, packing), packing.layout};
    if (!is_matmul) {
      packed.layout.axes.erase(packed.layout.axes.begin());
    } else if (is_one_matrix) {
      packed.layout.axes[0] = weights.layout.axes[0];
    }
    weights = std::move(packed);
  }

 private:
  static bool is_packable(const Layout& layout) {
    const auto is_known = [](const plan::AxisLayout& axis) {
      return axis.empty() || (axis.size() == 1 && axis[0].extent.is_constant() && axis[0].stride.is_constant());
    };
    return layout.offset.is_constant() && std::ranges::all_of(layout.axes, is_known);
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
      entry->second = plan_.add(
          {.role = plan::Tensor::Role::kWeight, .dtype = original.dtype, .elements = packing.elements, .pack = fill});
    }
    return entry->second;
  }

  plan::Plan& plan_;
  std::map<std::pair<plan::TensorId, std::string>, plan::TensorId> packed_;
};

}  // namespace

void pack_weights(plan::Plan& plan, const FastPaths& fast_paths) {
  plan::pack_quantized_weights(plan, [&](const plan::Step&, const plan::Anchor& anchor, const plan::CodedLines& lines) {
    return pack_coded(plan, anchor, lines);
  });
  if (!fast_paths.packing) return;
  Packer packer(plan);
  for (plan::Segment& segment : plan.segments) {
    for (plan::Step& step : segment) {
      if (step.anchor) packer.pack(*step.anchor);
    }
  }
}

}  // namespace pumice::gpu
