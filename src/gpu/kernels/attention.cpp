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

AttentionSources AttentionSources::of(Context& context, Expr batch, bool cooperative) {
  const Job& job = context.job;
  const auto source = [&](const plan::Access& access) { return strided_source(context, access, batch, cooperative); };
  return {source(job.operand(0)), source(job.operand(1)),
          source({job.operand(2).tensor, job.operand(2).layout.transposed({0, 2, 1})})};
}

AttentionFeed::AttentionFeed(Context& context, const AttentionSources& sources, const Tiles& tiles, Expr first_query,
                             Expr key_count)
    : context_(context),
      keys_(sources.keys),
      tiles_(tiles),
      key_count_(key_count),
      query_loader_(context, sources.queries, tiles.queries.shape, first_query),
      first_keys_(context, sources.keys, tiles.keys.shape, 0),
      value_loader_(context, sources.values, tiles.values.shape, 0) {
  query_loader_.fetch(query_slab_, 0);
  context.k.when(0 < key_count, [&] {
    first_keys_.fetch(key_slab_, 0);
    value_loader_.fetch(value_slab_, 0);
  });
  query_loader_.stash(query_slab_, tiles.queries);
}

void AttentionFeed::advance_keys(Expr next_key) const {
  first_keys_.stash(key_slab_, tiles_.keys);
  context_.k.when(next_key < key_count_,
                  [&] { TileLoader(context_, keys_, tiles_.keys.shape, next_key).fetch(key_slab_, 0); });
}

void AttentionFeed::advance_values(Expr next_key) const {
  value_loader_.stash(value_slab_, tiles_.values);
  context_.k.when(next_key < key_count_, [&] { value_loader_.fetch(value_slab_, next_key); });
}

Lanes load_bias(Context& context, Expr batch, Expr query, Expr first_key, int count) {
  Lanes bias;
  if (context.job.operands().size() < 4) return bias;
  const auto& [tensor, layout] = context.job.operand(3);
  const Expr start = context.offset(layout, batch, query);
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
