// What the attention kernels share, and the choice among them.
#include "gpu/kernels/attention.hpp"

#include <numbers>

#include "base/check.hpp"
#include "gpu/kernels/elements.hpp"
#include "gpu/kernels/kernels.hpp"
#include "gpu/kernels/math.hpp"
#include "graph/hidden_keys.hpp"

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
      sum = &part == parts.data() ? relaxed_mul(term, factor) : fma(term, factor, sum);
    };
    add(all.total, part.total);
    for (size_t i = 0; i < all.values.size(); ++i) add(all.values[i], part.values[i]);
  }
  return all;
}

Exprs PartialAttention::results(Context& context, const op::Attention& attention, Expr row) const {
  if (attention.gives_statistics) {  // the first of the columns is an even one
    Exprs statistics;
    while (statistics.size() < values.size()) statistics.push_back(statistics.size() % 2 == 0 ? maximum : total);
    return statistics;
  }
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
  for (const Expr value : values)
    results.push_back(context.k.value(select(is_zero, 0.0, relaxed_mul(value, factor)), Type::kF32));
  return results;
}

AttentionSources AttentionSources::of(Context& context, Expr batch) {
  const Job& job = context.job;
  const auto source = [&](const plan::Access& access) { return strided_source(context, access, batch); };
  return {source(job.operand(0)), source(job.operand(1)), source(transposed_values(job))};
}

plan::Access AttentionSources::transposed_values(const Job& job) {
  return {job.operand(2).tensor, job.operand(2).layout.transposed({0, 2, 1})};
}

bool skips_keys(const Job& job, const op::Attention& attention) {
  return skips_hidden_keys(attention, job.step.anchor->attention_extras().bias.has_value());
}

KeyRange KeyRange::counted(Context& context, const op::Attention& attention, Expr batch, Expr query) {
  if (skips_keys(context.job, attention)) return of(context, attention, batch, query);
  return {0, context.size(context.job.operand(1).layout.extent(1))};
}

// Each limit is applied before the window's size is added, so that no sum overflows.
KeyRange KeyRange::of(Context& context, const op::Attention& attention, Expr batch, Expr query) {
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

Scorer::Scorer(Context& context, const op::Attention& attention, Expr batch, Expr query)
    : context_(&context),
      attention_(attention),
      operands_(context.job.step.anchor->attention_extras()),
      batch_(batch),
      query_(query) {
  if (attention.has_bounds() && !skips_keys(context.job, attention))
    range_ = KeyRange::of(context, attention, batch, query);
}

void Scorer::fetch(Expr first_key, int count) {
  for (int i = 0; range_ && i < count; ++i) keys_.push_back(first_key + i);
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
  Expr score = adds_first ? fma(product, factor, bias_[index].value()) : relaxed_mul(product, factor);
  if (!selects) return score;
  Expr is_seen = mask_.empty() ? Expr(true) : mask_[index].value();
  if (range_) is_seen = is_seen & range_->contains(keys_[index]);
  score = select(is_seen, score, attention_.fill);
  return bias_.empty() || adds_first ? score : relaxed_add(score, bias_[index].value());
}

Expr Scorer::weight(size_t index, Expr product, Expr reference) const {
  using std::numbers::log2e;
  const Expr shift = relaxed_mul(reference, -log2e);
  const bool only_scales = attention_.softcap <= 0 && !range_ && mask_.empty() && bias_.empty();
  return exp2(only_scales ? fma(product, attention_.scale * log2e, shift) : fma(score(index, product), log2e, shift));
}

plan::Kernel generate_attention(const Job& job, const op::Attention& attention) {
  std::optional<plan::Kernel> kernel = generate_decode_attention(job, attention);
  require<UnsupportedError>(kernel || job.step.anchor->lookups.empty(), "its workgroups are too small for paged keys");
  if (!kernel) kernel = generate_register_attention(job, attention);
  if (!kernel) kernel = generate_cooperative_attention(job, attention);
  return kernel ? std::move(*kernel) : generate_flash_attention(job, attention);
}

}  // namespace pumice::gpu
