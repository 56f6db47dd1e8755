// What the attention kernels share, and the choice among them.
#include "gpu/kernels/attention.hpp"

#include "gpu/kernels/elements.hpp"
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

Scorer::Scorer(Context& context, const op::Attention& attention, Expr batch, Expr query)
    : context_(&context),
      attention_(attention),
      operands_(context.job.step.anchor->attention_extras()),
      batch_(batch),
      query_(query) {}

void Scorer::fetch(Expr first_key, int count) {
  if (operands_.bias) fetch(*operands_.bias, first_key, count, bias_);
  if (operands_.mask) fetch(*operands_.mask, first_key, count, mask_);
}

void Scorer::fetch(const plan::Access& operand, Expr first_key, int count, std::vector<Element>& elements) const {
  const auto& [tensor, layout] = operand;
  const Expr start = context_->offset(layout, batch_, query_);
  const int run = has_runs(layout, 2, count) ? count : 1;
  for (int i = 0; i < count; i += run) {
    const Expr key = min(first_key + i, context_->size(layout.extent(2)) - run);
    const std::vector<Expr> words = context_->fetch(tensor, start + context_->offset(layout.axes[2], key), run);
    for (int position = 0; position < run; ++position)
      elements.push_back({context_->job.dtype(tensor), words, position});
  }
}

Expr Scorer::Element::value() const { return decode_at(dtype, words, position); }

Expr Scorer::score(size_t index, Expr product) const {
  if (mask_.empty())
    return bias_.empty() ? product * attention_.scale : fma(product, attention_.scale, bias_[index].value());
  const Expr masked = select(mask_[index].value(), product * attention_.scale, attention_.fill);
  return bias_.empty() ? masked : masked + bias_[index].value();
}

plan::Kernel generate_attention(const Job& job, const op::Attention& attention) {
  std::optional<plan::Kernel> kernel = generate_thin_attention(job, attention);
  if (!kernel) kernel = generate_register_attention(job, attention);
  return kernel ? std::move(*kernel) : generate_tiled_attention(job, attention);
}

}  // namespace pumice::gpu
