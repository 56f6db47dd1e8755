// Choosing among a step's kernels by measurement: now, or in an earlier process.
#include "compile/tuner.hpp"

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <cstring>
#include <thread>

#include "base/activity.hpp"
#include "base/check.hpp"
#include "base/log.hpp"
#include "base/parallel.hpp"
#include "compile/program_store.hpp"
#include "compile/trial.hpp"
#include "plan/work.hpp"

namespace pumice::compile {
namespace {

using Verdict = TunedStep::Verdict;
using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

// A kernel is repeated for this long in one submit, beside which the submit's own cost hardly varies.
constexpr double kSecondsPerSample = 2e-3;
constexpr size_t kMostRepeats = 256;
// Candidates take turns, so that a change in the device's clock meets them all. Each one's best round counts.
constexpr int kRounds = 4;
// After a round, one that takes this many times as long as the best is out.
constexpr double kHopeless = 1.5;
// A candidate must beat the default by more than noise can.
constexpr double kMargin = 0.98;
// A GPU that has been idle takes a while to raise its clock.
constexpr std::chrono::milliseconds kStopwatchWarmUp{50};
// Enough to keep the cores busy to near the end of a batch, and few enough that progress shows.
constexpr size_t kBuildsPerCore = 12;

struct Candidate {
  ContentHash hash;
  BuiltKernel built;
  uint64_t scratch_bytes = 0;
  TunedStep::Candidate result;
};

/// A Winner as it is stored.
using Record = std::array<uint64_t, 3>;

// A winner was checked on one driver, and is trusted on no other.
std::string kind_of(const DeviceInfo& device) {
  return fmt::format("{}, driver {}", device.name, device.driver_version);
}

ContentHash hash_of_kernel(const plan::Kernel& kernel) {
  std::vector<uint64_t> words;
  for (const plan::Launch& launch : kernel.launches) {
    const ContentHash code = hash_of_code(launch.program);
    words.insert(words.end(), {code.first, code.second, launch.workgroups[0], launch.workgroups[1],
                               launch.workgroups[2], launch.bindings.size()});
  }
  return hash_of(std::as_bytes(std::span(words)));
}

// It goes to the driver directly, so that the losers fill no cache.
Candidate build(hal::Device& device, const std::function<plan::Kernel()>& generate) {
  Candidate candidate;
  try {
    plan::Kernel kernel = generate();
    candidate.hash = hash_of_kernel(kernel);
    candidate.scratch_bytes = kernel.scratch_bytes;
    for (const plan::Launch& launch : kernel.launches) candidate.result.launches.push_back(launch.program.name);
    for (const plan::Launch& launch : kernel.launches)
      candidate.built.launches.push_back(
          {launch.program.name, device.build(launch.program), launch.bindings, launch.workgroups});
  } catch (const UnsupportedError& error) {
    candidate.result.verdict = Verdict::kRefused;
    candidate.result.note = error.what();
  }
  return candidate;
}

class Stopwatch {
 public:
  explicit Stopwatch(hal::Device& device) : device_(device) {}

  /// Call it after the device has been idle.
  void warm_up(const std::shared_ptr<hal::CommandList>& list) {
    if (device_.target().is_emulated || std::exchange(is_warm_, true)) return;
    for (const Clock::time_point end = Clock::now() + kStopwatchWarmUp; Clock::now() < end;) time(list);
    const std::shared_ptr<hal::CommandList> nothing = device_.record({});
    double least = INFINITY;
    for (int round = 0; round < kRounds; ++round) least = std::min(least, time(nothing));
    round_trip_ = least;
  }

  /// In seconds, without what any submit costs.
  double time(const std::shared_ptr<hal::CommandList>& list) const {
    check_cancelled();
    const Clock::time_point start = Clock::now();
    device_.submit({&list, 1})->wait();
    const double seconds = Seconds(Clock::now() - start).count();
    return std::max(seconds - round_trip_, seconds / 8);
  }

 private:
  hal::Device& device_;
  double round_trip_ = 0;
  bool is_warm_ = false;
};

// A GPU that is idle while the host builds kernels lowers its clock fourfold, and takes most of a second to raise it
// again.
std::jthread keep_busy(hal::Device& device, std::shared_ptr<hal::CommandList> list) {
  if (!list) return {};
  return std::jthread([&device, list = std::move(list)](const std::stop_token& stop) {
    try {
      while (!stop.stop_requested()) device.submit({&list, 1})->wait();
    } catch (const Error& error) {  // the thread that tunes will meet it too
      log_message(LogLevel::kDebug, error.what());
    }
  });
}

// Checks and times the candidates, and gives the winner.
size_t race(Trial& trial, std::span<Candidate> candidates, Stopwatch& stopwatch, double submit_seconds) {
  struct Runner {
    TunedStep::Candidate* result;
    const BuiltKernel* kernel;
    size_t repeats;
    std::shared_ptr<hal::CommandList> list;  // null for a kernel that is too long for one submit
  };
  std::vector<Runner> runners;
  for (Candidate& candidate : candidates) {
    if (candidate.result.verdict == Verdict::kRefused) continue;
    if (const std::optional<std::string> difference = trial.check(candidate.built)) {
      candidate.result.verdict = Verdict::kWrong;
      candidate.result.note = *difference;
    }
    const double once = trial.run(candidate.built);
    const auto repeats = static_cast<size_t>(std::clamp<double>(kSecondsPerSample / once, 1, kMostRepeats));
    candidate.result.milliseconds = INFINITY;
    runners.push_back({&candidate.result, &candidate.built, repeats,
                       once > submit_seconds ? nullptr : trial.repeat(candidate.built, repeats)});
  }
  if (runners[0].list) stopwatch.warm_up(runners[0].list);

  double best = INFINITY;
  for (int round = 0; round < kRounds; ++round) {
    for (const auto& [result, kernel, repeats, list] : runners) {
      if (round > 1 && result->milliseconds > kHopeless * best) continue;
      const double seconds = list ? stopwatch.time(list) / static_cast<double>(repeats) : trial.run(*kernel);
      result->milliseconds = std::min(result->milliseconds, 1e3 * seconds);
      if (result->verdict == Verdict::kRight) best = std::min(best, result->milliseconds);
    }
  }
  if (best > kMargin * candidates[0].result.milliseconds) return 0;
  return std::ranges::find_if(candidates,
                              [&](const Candidate& candidate) {
                                return candidate.result.verdict == Verdict::kRight &&
                                       candidate.result.milliseconds == best;
                              }) -
         candidates.begin();
}

}  // namespace

Tuner::Tuner(hal::Device& device, const plan::Backend& backend, std::optional<TuneOptions> options)
    : device_(device),
      backend_(backend),
      options_(std::move(options)),
      stored_(DiskCache::Shelf::kTuning, device.info()) {
  if (options_)
    require<InputError>(options_->candidates > 0, "tuning needs 1 or more candidates, not {}", options_->candidates);
}

std::optional<Tuner::Winner> Tuner::recall(ContentHash key) {
  {
    const std::scoped_lock lock(mutex_);
    if (const auto known = winners_.find(key); known != winners_.end()) return known->second;
  }
  if (options_ && options_->all_steps) return std::nullopt;
  const std::vector<std::byte> bytes = stored_.find(key);
  const std::scoped_lock lock(mutex_);
  if (Record record; bytes.size() == sizeof record) {
    std::memcpy(record.data(), bytes.data(), sizeof record);
    hints_[key] = {static_cast<int>(record[0]), {record[1], record[2]}};
  }
  const auto known = hints_.find(key);
  return known != hints_.end() ? std::optional(known->second) : std::nullopt;
}

TuningHints Tuner::hints() const {
  const std::scoped_lock lock(mutex_);
  std::map<ContentHash, Winner> all = winners_;
  all.insert(hints_.begin(), hints_.end());
  TuningHints hints{kind_of(device_.info()), {}};
  for (const auto& [key, winner] : all) {
    hints.winners.push_back(
        {key.first, key.second, static_cast<uint64_t>(winner.choice), winner.kernel.first, winner.kernel.second});
  }
  return hints;
}

void Tuner::take_hints(std::span<const TuningHints> all) {
  const std::scoped_lock lock(mutex_);
  for (const auto& [device, winners] : all) {
    if (device != kind_of(device_.info())) continue;
    for (const auto& words : winners) {
      if (words[2] <= INT32_MAX) hints_[{words[0], words[1]}] = {static_cast<int>(words[2]), {words[3], words[4]}};
    }
  }
}

std::set<const plan::Step*> Tuner::improve(const Workload& workload, std::span<const DraftStep> steps) {
  if (!device_.target().compiles_kernels) return {};
  std::unique_lock turn(tuning_, std::defer_lock);
  if (options_) turn.lock();

  std::vector<Family> families;
  std::map<ContentHash, size_t> places;
  for (const DraftStep& draft : steps) {
    if (draft.kernel->launches.empty() || (draft.kernel->choices == 1 && !(options_ && options_->all_steps))) continue;
    const auto [place, is_new] = places.try_emplace(hash_of_kernel(*draft.kernel), families.size());
    if (is_new) families.push_back({place->first, {}, recall(place->first)});
    families[place->second].alike.push_back(draft);
  }
  std::vector<Family*> open;
  for (Family& family : families) {
    if (options_ && !family.winner) open.push_back(&family);
  }
  if (!open.empty()) tune(workload, open);

  std::vector<std::pair<DraftStep, Winner>> changes;
  std::set<const plan::Step*> measured;
  for (const Family& family : families) {
    if (!family.winner || family.winner->choice >= family.alike[0].kernel->choices) continue;
    for (const DraftStep& draft : family.alike) {
      measured.insert(draft.step);
      if (family.winner->choice != 0) changes.emplace_back(draft, *family.winner);
    }
  }
  run_in_parallel(changes.size(), [&](size_t i) {
    const auto& [draft, winner] = changes[i];
    try {
      plan::Kernel kernel = backend_.compile(workload.plan, *draft.step, workload.capacity, {.choice = winner.choice});
      if (hash_of_kernel(kernel) == winner.kernel) *draft.kernel = std::move(kernel);
    } catch (const UnsupportedError&) {  // NOLINT(bugprone-empty-catch): the default stays
    }
  });
  return measured;
}

void Tuner::tune(const Workload& workload, std::span<Family* const> families) {
  const Activity activity({.what = "tuning"});
  const size_t batch_size = kBuildsPerCore * available_cores();
  std::shared_ptr<hal::CommandList> pastime;
  if (!families.empty() && !device_.target().is_emulated) {
    const Candidate first = build(device_, [&] { return *families[0]->alike[0].kernel; });
    if (first.result.verdict != Verdict::kRefused) {
      Trial trial(device_, workload, families[0]->alike, first.scratch_bytes);
      const double repeats = std::min<double>(device_.target().submit_seconds / trial.run(first.built), kMostRepeats);
      if (repeats >= 1) pastime = trial.repeat(first.built, static_cast<size_t>(repeats));
    }
  }
  for (size_t done = 0; done < families.size();) {
    std::jthread busy = keep_busy(device_, pastime);
    std::vector<std::pair<const plan::Step*, int>> wanted;
    std::vector<size_t> counts;
    while (wanted.size() < batch_size && done + counts.size() < families.size()) {
      const DraftStep& draft = families[done + counts.size()]->alike[0];
      const int count = std::min(draft.kernel->choices, options_->candidates);
      for (int choice = 0; choice < count; ++choice) wanted.emplace_back(draft.step, choice);
      counts.push_back(count);
    }
    std::vector<Candidate> batch(wanted.size());
    run_in_parallel(batch.size(), [&](size_t i) {
      batch[i] = build(device_, [&] {
        return backend_.compile(workload.plan, *wanted[i].first, workload.capacity, {.choice = wanted[i].second});
      });
    });

    busy = {};
    Stopwatch stopwatch(device_);
    std::span<Candidate> rest = batch;
    for (const size_t count : counts) {
      Family& family = *families[done++];
      const plan::Step& step = *family.alike[0].step;
      std::span<Candidate> candidates = rest.first(count);
      rest = rest.subspan(count);
      TunedStep report{step.name, plan::describe_work(workload.plan, step, workload.symbols), family.alike.size()};
      if (candidates[0].result.verdict == Verdict::kRefused) {
        candidates = candidates.first(1);  // there is nothing to check the others against
      } else {
        Trial trial(device_, workload, family.alike,
                    std::ranges::max_element(candidates, {}, &Candidate::scratch_bytes)->scratch_bytes);
        report.winner = race(trial, candidates, stopwatch, device_.target().submit_seconds);
      }
      for (const Candidate& candidate : candidates) report.candidates.push_back(candidate.result);
      const ContentHash kernel = candidates[report.winner].hash;
      family.winner = {static_cast<int>(report.winner), kernel};
      const Record record = {report.winner, kernel.first, kernel.second};
      if (count > 1) stored_.store(family.key, std::as_bytes(std::span(record)));
      {
        const std::scoped_lock lock(mutex_);
        winners_[family.key] = *family.winner;
        measured_.push_back(std::move(report));
      }
      if (options_->progress) options_->progress(done, families.size());
    }
    stored_.trim();
  }
}

std::vector<TunedStep> Tuner::measured() const {
  const std::scoped_lock lock(mutex_);
  return measured_;
}

}  // namespace pumice::compile
