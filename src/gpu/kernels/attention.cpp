// What the attention kernels share, and the choice among them.
#include "gpu/kernels/attention.hpp"

#include "gpu/kernels/kernels.hpp"

namespace pumice::gpu {

PartialAttention PartialAttention::merge(std::span<const PartialAttention> parts) {
  PartialAttention all = parts[0];
  if (parts.size() == 1) return all;
  for (const PartialAttention& part : parts.subspan(1)) all.maximum = max(all.maximum, part.maximum);
  for (const PartialAttention& part : parts) {
    const Expr factor = exp(part.maximum - all.maximum);
    const auto add = [&](Expr& sum, Expr term) {
      sum = &part == parts.data() ? term * factor : fma(term, factor, sum);
    };
    add(all.total, part.total);
    for (size_t i = 0; i < all.values.size(); ++i) add(all.values[i], part.values[i]);
  }
  return all;
}

Lanes PartialAttention::results(Context& context, const op::Attention& attention) const {
  const Expr is_zero =
      attention.zero_nan_rows ? ~(total > 0.0) : context.size(context.job.operand(1).layout.extent(1)) == 0;
  const Expr inverse = 1.0 / total;
  Lanes lanes;
  for (const Expr value : values) lanes.push_back(context.k.value(select(is_zero, 0.0, value * inverse), Type::kF32));
  return lanes;
}

Lanes load_bias(Context& context, Expr batch, Expr query, Expr first_key, int count) {
  Lanes bias;
  if (context.job.operands().size() < 4) return bias;
  const auto& [tensor, layout] = context.job.operand(3);
  const Expr start =
      context.size(layout.offset) + context.offset(layout.axes[0], batch) + context.offset(layout.axes[1], query);
  const int run = has_runs(layout, 2, count) ? count : 1;
  for (int i = 0; i < count; i += run) {
    const Expr key = min(first_key + i, context.size(layout.extent(2)) - run);
    for (const Expr value : context.load(tensor, start + context.offset(layout.axes[2], key), run))
      bias.push_back(value);
  }
  return bias;
}

plan::Kernel generate_attention(const Job& job, const op::Attention& attention) {
  std::optional<plan::Kernel> kernel = generate_thin_attention(job, attention);
  if (!kernel) kernel = generate_register_attention(job, attention);
  return kernel ? std::move(*kernel) : generate_tiled_attention(job, attention);
}

}  // namespace pumice::gpu
