// What the attention kernels share, and the choice among them.
#include "gpu/kernels/attention.hpp"

#include "gpu/kernels/elements.hpp"
#include "gpu/kernels/kernels.hpp"
#include "gpu/kernels/math.hpp"

namespace pumice::gpu {

namespace {

// The one element that an operand of [batch, 1, 1] has for this batch.
Expr load_for_batch(Context& context, const plan::Access& operand, Expr batch) {
  return context.load(operand.tensor, context.offset(operand.layout, batch, 0), 1)[0];
}

}  // namespace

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

Exprs PartialAttention::results(Context& context, const op::Attention& attention, Expr row) const {
  Expr sum = total;
  std::optional<Expr> rescale;
  if (const std::optional<plan::Access> sinks = context.job.step.anchor->attention_extras().sinks) {
    const Expr sink = load_for_batch(context, *sinks, row / context.size(context.job.operand(0).layout.extent(1)));
    const Expr highest = max(maximum, sink);
    rescale = exp(maximum - highest);
    sum = fma(total, *rescale, exp(sink - highest));
  }
  const Expr is_zero =
      attention.zero_nan_rows ? ~(sum > 0.0) : context.size(context.job.operand(1).layout.extent(1)) == 0;
  const Expr factor = rescale.value_or(1.0) / sum;
  Exprs results;
  for (const Expr value : values) results.push_back(context.k.value(select(is_zero, 0.0, value * factor), Type::kF32));
  return results;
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
  query_loader_.fetch(query_registers_, 0);
  context.k.when(0 < key_count, [&] {
    first_keys_.fetch(key_registers_, 0);
    value_loader_.fetch(value_registers_, 0);
  });
  query_loader_.stash(query_registers_, tiles.queries);
}

void AttentionFeed::advance_keys(Expr next_key) const {
  first_keys_.stash(key_registers_, tiles_.keys);
  context_.k.when(next_key < key_count_,
                  [&] { TileLoader(context_, keys_, tiles_.keys.shape, next_key).fetch(key_registers_, 0); });
}

void AttentionFeed::advance_values(Expr next_key) const {
  value_loader_.stash(value_registers_, tiles_.values);
  context_.k.when(next_key < key_count_, [&] { value_loader_.fetch(value_registers_, next_key); });
}

// Each limit is applied before the window's size is added, so that no sum overflows.
std::optional<KeyRange> KeyRange::of(Context& context, const op::Attention& attention, Expr batch, Expr query) {
  if (!attention.has_bounds()) return std::nullopt;
  const AttentionExtras<plan::Access> extras = context.job.step.anchor->attention_extras();
  const auto as_signed = [&](Expr index) { return bitcast(context.k.value(index, Type::kU32), Type::kI32); };
  Expr position = as_signed(query + context.size(attention.offset));
  if (extras.offsets) position = position + load_for_batch(context, *extras.offsets, batch);

  Expr first = as_signed(0);
  Expr end = as_signed(context.size(context.job.operand(1).layout.extent(1)));
  if (const int64_t before = attention.keys_before; before != op::Attention::kUnbounded)
    first = max(position, before) - before;
  if (const int64_t after = attention.keys_after; after != op::Attention::kUnbounded)
    end = min(position, end - (after + 1)) + (after + 1);
  if (extras.lengths) end = min(end, load_for_batch(context, *extras.lengths, batch));
  return KeyRange{bitcast(first, Type::kU32), bitcast(max(end, first) - first, Type::kU32)};
}

Scorer::Scorer(Context& context, const op::Attention& attention, Expr batch, Expr query, std::optional<KeyRange> range)
    : context_(&context),
      attention_(attention),
      operands_(context.job.step.anchor->attention_extras()),
      batch_(batch),
      query_(query),
      range_(range) {}

void Scorer::fetch(Expr first_key, int count) {
  if (range_) {
    const Expr start = first_key - range_->first;
    for (int i = 0; i < count; ++i) keys_in_range_.push_back(start + i);
  }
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
  double factor = attention_.scale;
  if (attention_.softcap > 0) {
    product = tanh(product * (factor / attention_.softcap));
    factor = attention_.softcap;
  }
  const bool selects = range_ || !mask_.empty();
  const bool adds_first = !bias_.empty() && (attention_.bias_first || !selects);
  Expr score = adds_first ? fma(product, factor, bias_[index].value()) : product * factor;
  if (!selects) return score;
  Expr is_seen = mask_.empty() ? Expr(true) : mask_[index].value();
  if (range_) is_seen = is_seen & (keys_in_range_[index] < range_->count);
  score = select(is_seen, score, attention_.fill);
  return bias_.empty() || adds_first ? score : score + bias_[index].value();
}

plan::Kernel generate_attention(const Job& job, const op::Attention& attention) {
  std::optional<plan::Kernel> kernel = generate_decode_attention(job, attention);
  if (!kernel) kernel = generate_register_attention(job, attention);
  return kernel ? std::move(*kernel) : generate_flash_attention(job, attention);
}

}  // namespace pumice::gpu
