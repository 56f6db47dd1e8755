// Gathers the times of launches into a profile.
#include "execute/profiler.hpp"

#include <algorithm>

#include "plan/work.hpp"

namespace pumice::execute {
namespace {

constexpr size_t kMaxEvents = 1'000'000;

// A short loop is unrolled, so that each of its turns has steps of its own. They get one row, as a longer loop's do.
void merge_repeated_steps(Profile& profile) {
  std::vector<NodeProfile> merged;
  std::vector<size_t> new_places;
  std::map<std::vector<std::string>, size_t> places;
  for (NodeProfile& node : profile.nodes) {
    std::vector<std::string> key = {node.name, node.work};
    for (const NodeProfile::Launch& launch : node.launches) key.push_back(launch.name);
    const auto [place, is_new] = places.try_emplace(std::move(key), merged.size());
    new_places.push_back(place->second);
    if (is_new) {
      merged.push_back(std::move(node));
      continue;
    }
    NodeProfile& sum = merged[place->second];
    for (const auto figure : {&NodeProfile::first_ms, &NodeProfile::average_ms, &NodeProfile::times_called,
                              &NodeProfile::operations, &NodeProfile::bytes_moved})
      sum.*figure += node.*figure;
    sum.memory_bytes = std::max(sum.memory_bytes, node.memory_bytes);
    for (size_t launch = 0; launch < node.launches.size(); ++launch)
      sum.launches[launch].average_ms += node.launches[launch].average_ms;
  }
  profile.nodes = std::move(merged);
  for (Profile::Event& event : profile.last_run) event.node = new_places[event.node];
}

}  // namespace

void Profiler::begin_run() {
  profile_.runs_ms.push_back(0);
  profile_.last_run.clear();
}

void Profiler::add(const plan::Plan& plan, const plan::Step& step, const compile::BuiltKernel& kernel,
                   std::span<const int64_t> symbols, std::span<const double> seconds) {
  const auto [place, is_new] = places_.try_emplace({&kernel, step.name, kernel.launches.size()}, profile_.nodes.size());
  if (is_new) {
    NodeProfile& node = profile_.nodes.emplace_back();
    node.name = step.name;
    node.work = plan::describe_work(plan, step, symbols);
    node.type = types_.contains(step.name) ? types_.at(step.name) : std::string(plan::kind_of(step));
    for (const compile::BuiltLaunch& launch : kernel.launches) {
      const std::string name = launch.name == step.name ? std::string(plan::kind_of(step)) : launch.name;
      node.launches.push_back({kernel.is_fallback ? name + " on the CPU" : name});
    }
  }
  NodeProfile& node = profile_.nodes[place->second];
  const plan::Work work = plan::measure_work(plan, step, symbols);
  ++node.times_called;
  node.memory_bytes = std::max(node.memory_bytes, work.bytes_written);
  node.operations += work.operations;
  node.bytes_moved += static_cast<double>(work.bytes_read + work.bytes_written);
  for (size_t launch = 0; launch < seconds.size(); ++launch) {
    const double milliseconds = 1e3 * seconds[launch];
    node.launches[launch].average_ms += milliseconds;
    node.average_ms += milliseconds;
    if (profile_.runs_ms.size() == 1) node.first_ms += milliseconds;
    profile_.runs_ms.back() += milliseconds;
    if (profile_.last_run.size() < kMaxEvents) profile_.last_run.push_back({place->second, launch, milliseconds});
  }
}

void Profiler::clear() {
  places_.clear();
  profile_ = {profile_.device};
}

Profile Profiler::finish() && {
  merge_repeated_steps(profile_);
  const auto runs = static_cast<double>(profile_.runs_ms.size());
  for (NodeProfile& node : profile_.nodes) {
    for (double* sum : {&node.average_ms, &node.times_called, &node.operations, &node.bytes_moved}) *sum /= runs;
    for (NodeProfile::Launch& launch : node.launches) launch.average_ms /= runs;
  }
  return std::move(profile_);
}

}  // namespace pumice::execute
