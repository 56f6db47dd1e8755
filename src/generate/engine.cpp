// Runs steps on the devices.
#include "generate/engine.hpp"

#include <algorithm>
#include <cstring>

#include "base/activity.hpp"
#include "execute/array_storage.hpp"
#include "hal/process_gate.hpp"

namespace pumice::generate {
namespace {

using execute::Destination;

// A GPU's first runs of a recording are measured, to cut it into submits, and take several times as long.
constexpr int kMeasuredRuns = 2;

template <typename T>
Input input_of(std::string name, const std::vector<T>& elements, std::vector<int64_t> shape) {
  return {std::move(name), HostView(std::span(elements), std::move(shape))};
}

// A size in each doubling, from `most` down to `least`.
std::vector<int64_t> halvings(int64_t most, int64_t least) {
  std::vector sizes{most};
  while (sizes.back() > least) sizes.push_back(ceil_div<int64_t>(sizes.back(), 2));
  return sizes;
}

}  // namespace

// The inputs of `layers_source`. They start as padding, which writes nothing to the cache.
struct Engine::Rows {
  Rows(bool is_chunk, int64_t tokens_in_all, int64_t width)
      : is_chunk(is_chunk),
        count(is_chunk ? 1 : tokens_in_all),
        length(is_chunk ? tokens_in_all : 1),
        width(width),
        tokens(tokens_in_all),
        positions(tokens_in_all),
        places(tokens_in_all, op::Scatter::kNowhere),
        table(count * width) {}

  std::vector<Input> inputs() const {
    return {input_of("tokens", tokens, {count, length}), input_of("positions", positions, {count, length}),
            input_of("places", places, {count, length}), input_of("table", table, {count, width})};
  }

  bool is_chunk;
  int64_t count;
  int64_t length;
  int64_t width;
  std::vector<int32_t> tokens;
  std::vector<int32_t> positions;
  std::vector<int32_t> places;
  std::vector<int32_t> table;
  std::vector<int64_t> last_rows;  // of each span
};

Engine::Engine(const std::shared_ptr<const Decoder>& decoder, const Placement& placement)
    : limits_(placement.limits),
      vocabulary_(decoder->hyperparameters().vocabulary),
      hidden_(decoder->hyperparameters().hidden) {
  for (const Stage& stage : placement.stages) stages_.emplace_back(decoder, stage, limits_);
  prepare_layers(Rows(false, 1, limits_.table_width()));
}

bool Engine::runs_ahead() const { return stages_.size() == 1 && !last_target().has_host_memory; }

Engine::Rows Engine::lay_out(const Step& step) const {
  int64_t tokens = 0;
  for (const Span& span : step.spans) tokens += std::ssize(span.tokens);
  // A chunk copies the pages that its table names. A size of 1 would have kernels of its own.
  Rows rows = step.is_chunk ? Rows(true, tokens, std::max<int64_t>(2, std::ssize(step.spans[0].pages)))
                            : Rows(false, limits_.padded_rows(tokens), limits_.table_width());
  for (int64_t at = 0; const Span& span : step.spans) {
    for (int64_t position = span.position; position < span.end(); ++position, ++at) {
      rows.tokens[at] = span.tokens[position - span.position];
      rows.positions[at] = static_cast<int32_t>(position);
      rows.places[at] = static_cast<int32_t>(span.pages[position / kPageTokens] * kPageTokens + position % kPageTokens);
      if (at < rows.count) std::ranges::copy(span.pages, rows.table.begin() + at * rows.width);
    }
    rows.last_rows.push_back(step.is_chunk ? 0 : at - 1);
  }
  return rows;
}

Array Engine::run_layers(const Rows& rows) {
  std::vector<Input> inputs = rows.inputs();
  for (size_t index = 0;; ++index) {
    model::LoadedModel& layers = rows.is_chunk ? stages_[index].chunk() : stages_[index].batch(rows.count);
    Array result = layers.run(inputs, Destination::kDevice)[0];
    if (index + 1 == stages_.size()) return result;
    inputs.push_back({"hidden", std::move(result)});
  }
}

void Engine::prepare_layers(const Rows& rows) {
  std::vector<Input> inputs = rows.inputs();
  const std::vector<float> hidden(stages_.size() > 1 ? rows.tokens.size() * hidden_ : 0);
  for (const StageModel& stage : stages_) {
    (rows.is_chunk ? stage.chunk() : stage.batch(rows.count)).prepare(inputs);
    inputs.push_back(input_of("hidden", hidden, {rows.count, rows.length, hidden_}));
  }
}

Array Engine::penalize(const Step& step, const Rows& rows, const Array& logits) {
  const int64_t words = ceil_div(vocabulary_, kTokensPerWord);
  std::vector<float> penalties(rows.count, 1);
  std::vector<uint32_t> seen(rows.count * words);
  std::vector<int32_t> latest(rows.count);
  for (size_t index = 0; index < step.spans.size(); ++index) {
    const Span& span = step.spans[index];
    if (!span.draw) continue;
    const int64_t row = rows.last_rows[index];
    penalties[row] = static_cast<float>(span.draw->sampling.repetition_penalty);
    std::ranges::copy(span.draw->seen, seen.begin() + row * words);
    latest[row] = span.tokens.back();
  }
  const std::vector<Input> inputs{{"logits", logits},
                                  input_of("penalty", penalties, {rows.count}),
                                  input_of("seen", seen, {rows.count, words}),
                                  input_of("tokens", latest, {rows.count})};
  return stages_.back().penalty(rows.count).run(inputs, Destination::kDevice)[0];
}

Array Engine::sample(Sampler sampler, const Array& logits, const SamplerInputs& inputs) {
  return stages_.back().sampler(sampler, logits.shape()[0]).run(inputs.with_logits(logits), Destination::kMapped)[0];
}

void Engine::copy_page(const PageCopy& copy) {
  const std::vector<int32_t> from{copy.from}, to{copy.to};
  for (const StageModel& stage : stages_) {
    stage.page_to_spare().run({input_of("page", from, {})}, Destination::kDevice);
    stage.spare_to_page().run({input_of("page", to, {})}, Destination::kDevice);
  }
}

Engine::Results Engine::start(const Step& step) {
  for (const PageCopy& copy : step.copies) copy_page(copy);
  const Rows rows = lay_out(step);
  Array logits = run_layers(rows);
  if (std::ranges::any_of(step.spans, [](const Span& span) { return span.draw && !span.draw->seen.empty(); }))
    logits = penalize(step, rows, logits);

  // A row's sampler depends on its own settings alone, and so does its token.
  std::map<Sampler, std::vector<size_t>> spans_by_sampler;
  for (size_t index = 0; index < step.spans.size(); ++index) {
    if (const std::optional<Draw>& draw = step.spans[index].draw)
      spans_by_sampler[choose_sampler(draw->sampling, vocabulary_, last_target())].push_back(index);
  }
  Results results;
  results.sources_.resize(step.spans.size());
  for (const auto& [sampler, indices] : spans_by_sampler) {
    SamplerInputs inputs(sampler, rows.count, vocabulary_);
    for (const size_t index : indices) {
      const Span& span = step.spans[index];
      inputs.set(rows.last_rows[index], span.draw.value(), span.end());
      results.sources_[index] = {results.arrays_.size(), rows.last_rows[index]};
    }
    results.arrays_.push_back(sample(sampler, logits, inputs));
  }
  if (results.arrays_.empty()) results.arrays_.push_back(logits);  // only to wait for
  return results;
}

// The tokens lie in mapped memory. To read them as any array would also wait for the step that is queued behind.
std::vector<int32_t> Engine::Results::read() const {
  for (const Array& array : arrays_) array.wait();
  std::optional<hal::DriverCall> gate;  // or the driver's exit handler could unmap them
  if (!hal_of(arrays_.front().device())->target().has_host_memory) gate.emplace();
  std::vector<int32_t> tokens(sources_.size(), kNoToken);
  for (size_t span = 0; span < tokens.size(); ++span) {
    const std::optional<Source>& source = sources_[span];
    if (!source) continue;
    const execute::Lease memory = execute::storage_of(arrays_[source->array]).memory();
    std::memcpy(&tokens[span], memory->mapped() + source->row * sizeof(int32_t), sizeof(int32_t));
  }
  return tokens;
}

// A step writes only to places that are not yet in use, so all that is in use is still whole.
void Engine::recover() {
  for (const StageModel& stage : stages_) stage.chunk().trust_state();
}

// The largest sizes come first, so that the device's pool makes its working memory once.
void Engine::warm_up() {
  const int runs = last_target().has_host_memory ? 0 : kMeasuredRuns + 1;
  for (const int64_t width : halvings(limits_.table_width(), 2)) {
    for (const int64_t length : halvings(std::min({limits_.chunk, limits_.context, width * kPageTokens}), 2)) {
      const Rows rows(true, length, width);
      const uint64_t known = recordings();
      prepare_layers(rows);
      if (recordings() == known || length > kMaxRows) continue;  // a longer chunk holds no other stream up
      for (int run = 0; run < runs; ++run) run_layers(rows).wait();
    }
  }
  for (const int64_t count : halvings(limits_.max_rows(), 1)) {
    const Rows rows(false, count, limits_.table_width());
    prepare_layers(rows);
    for (int run = 0; run < std::max(runs, 1); ++run) {
      const Array logits = penalize({}, rows, runs > 0 ? run_layers(rows) : zero_logits(count));
      for (const Sampler sampler : samplers_for(last_target()))
        sample(sampler, logits, {sampler, count, vocabulary_}).wait();
      copy_page({0, 0});
    }
  }
}

Array Engine::zero_logits(int64_t rows) const {
  const std::vector<float> zeros(rows * vocabulary_);
  return asarray(std::span(zeros), {rows, vocabulary_}, stages_.back().device());
}

uint64_t Engine::recordings() const {
  uint64_t count = 0;
  for (const StageModel& stage : stages_) count += stage.recordings();
  return count;
}

}  // namespace pumice::generate
