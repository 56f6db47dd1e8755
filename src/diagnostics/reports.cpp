// Profiles and the results of tuning, as tables, CSV and JSON.
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <nlohmann/json.hpp>
#include <numeric>

#include "base/text.hpp"
#include "pumice/profile.hpp"
#include "pumice/tuning.hpp"

namespace pumice {
namespace {

using Json = nlohmann::ordered_json;
using Nodes = std::vector<const NodeProfile*>;

std::string text_of(const Json& json) { return json.dump(-1, ' ', false, Json::error_handler_t::replace); }

double ratio(double part, double whole) { return whole > 0 ? part / whole : 0; }
double gflops(const NodeProfile& node) { return ratio(node.operations, node.average_ms) / 1e6; }
double gbps(const NodeProfile& node) { return ratio(node.bytes_moved, node.average_ms) / 1e6; }

std::string kernel_of(const NodeProfile& node) {
  std::vector<std::string_view> names;
  for (const NodeProfile::Launch& launch : node.launches) names.push_back(launch.name);
  return fmt::to_string(fmt::join(names, " + "));
}

struct RunStatistics {
  explicit RunStatistics(std::span<const double> times) : count(times.size()) {
    if (times.empty()) return;
    min = std::ranges::min(times);
    max = std::ranges::max(times);
    mean = std::accumulate(times.begin(), times.end(), 0.0) / static_cast<double>(count);
    for (const double time : times) deviation += (time - mean) * (time - mean) / static_cast<double>(count);
    deviation = std::sqrt(deviation);
  }

  size_t count;
  double min = 0;
  double max = 0;
  double mean = 0;
  double deviation = 0;
};

struct TypeSummary {
  NodeProfile sum;
  size_t count = 0;
};

// The costliest first.
std::vector<TypeSummary> summarize_types(const Profile& profile) {
  std::vector<TypeSummary> types;
  std::map<std::string, size_t> places;
  for (const NodeProfile& node : profile.nodes) {
    const auto [place, is_new] = places.try_emplace(node.type, types.size());
    if (is_new) types.push_back({{.type = node.type}});
    auto& [sum, count] = types[place->second];
    ++count;
    sum.average_ms += node.average_ms;
    sum.times_called += node.times_called;
    sum.memory_bytes += node.memory_bytes;
    sum.operations += node.operations;
    sum.bytes_moved += node.bytes_moved;
  }
  std::ranges::sort(types, std::greater(), [](const TypeSummary& type) { return type.sum.average_ms; });
  return types;
}

/// The columns that all tables share, for rows that are added in order.
class Shares {
 public:
  explicit Shares(const Profile& profile) : total_ms_(RunStatistics(profile.runs_ms).mean) {}

  static std::vector<std::string> titles(std::vector<std::string> first) {
    first.insert(first.end(), {"Avg ms", "%", "Cum %", "Mem KB", "Times called", "GFLOP/s", "GB/s"});
    return first;
  }

  std::vector<std::string> cells(std::vector<std::string> first, const NodeProfile& node) {
    const Json json = to_json(node);
    const auto fixed = [&](const char* key, int digits) {
      return fmt::format("{:.{}f}", json[key].get<double>(), digits);
    };
    first.insert(first.end(), {fixed("average_ms", 4), fixed("percent", 1), fixed("cumulative_percent", 1),
                               fmt::format("{:.1f}", static_cast<double>(node.memory_bytes) / 1e3),
                               fmt::format("{:g}", node.times_called), fixed("gflops", 1), fixed("gbps", 1)});
    return first;
  }

  Json to_json(const NodeProfile& node) {
    so_far_ms_ += node.average_ms;
    return {{"average_ms", node.average_ms},
            {"percent", 100 * ratio(node.average_ms, total_ms_)},
            {"cumulative_percent", 100 * ratio(so_far_ms_, total_ms_)},
            {"memory_bytes", node.memory_bytes},
            {"times_called", node.times_called},
            {"operations", node.operations},
            {"bytes_moved", node.bytes_moved},
            {"gflops", gflops(node)},
            {"gbps", gbps(node)}};
  }

 private:
  double total_ms_;
  double so_far_ms_ = 0;
};

std::string node_table(const Profile& profile, std::string_view title, const Nodes& nodes) {
  Rows rows = {Shares::titles({"Node type", "First ms"})};
  rows[0].insert(rows[0].end(), {"Name", "Kernel"});
  Shares shares(profile);
  for (const NodeProfile* node : nodes) {
    rows.push_back(shares.cells({node->type, fmt::format("{:.4f}", node->first_ms)}, *node));
    rows.back().insert(rows.back().end(), {node->name, kernel_of(*node)});
  }
  return fmt::format("\n{}\n{}", title, table(rows, "<>>>>>>>>"));
}

Nodes top_by(Nodes nodes, size_t count, double (*measure)(const NodeProfile*)) {
  std::ranges::stable_sort(nodes, std::greater(), measure);
  nodes.resize(std::min(count, nodes.size()));
  return nodes;
}

// Always quoted. A spreadsheet would take some beginnings for a formula, and an apostrophe keeps those text.
std::string csv_text(std::string_view text) {
  std::string field = text.find_first_of("=+-@\t\r") == 0 ? "\"'" : "\"";
  for (const char letter : text) field.append(letter == '"' ? 2 : 1, letter);
  return field + '"';
}

}  // namespace

std::string Profile::to_text(size_t top) const {
  const RunStatistics runs(runs_ms);
  std::string text =
      fmt::format("Whole runs on {} ({}), in ms\ncount={} min={:.4f} max={:.4f} mean={:.4f} deviation={:.4f}\n",
                  device.uri, printable(device.name), runs.count, runs.min, runs.max, runs.mean, runs.deviation);
  Rows types = {Shares::titles({"Node type", "Count"})};
  Shares shares(*this);
  for (const auto& [sum, count] : summarize_types(*this))
    types.push_back(shares.cells({sum.type, fmt::to_string(count)}, sum));
  text += "\nSummary by node type\n" + table(types, "<>>>>>>>>");

  Nodes all;
  for (const NodeProfile& node : nodes) all.push_back(&node);
  text += node_table(*this, "Top by time", top_by(all, top, [](const NodeProfile* node) { return node->average_ms; }));
  text += node_table(*this, "Top by memory",
                     top_by(all, top, [](const NodeProfile* node) { return static_cast<double>(node->memory_bytes); }));
  return text + node_table(*this, "Run order", all);
}

std::string Profile::to_csv() const {
  std::string text = "name,type,kernel,work,first_ms";
  const Json columns = Shares(*this).to_json({});
  for (const auto& column : columns.items()) text += "," + column.key();
  text += "\r\n";
  Shares shares(*this);
  for (const NodeProfile& node : nodes) {
    text += fmt::format("{},{},{},{},{}", csv_text(node.name), csv_text(node.type), csv_text(kernel_of(node)),
                        csv_text(node.work), node.first_ms);
    for (const Json& figure : shares.to_json(node)) text += "," + text_of(figure);
    text += "\r\n";
  }
  return text;
}

std::string Profile::to_json() const {
  Json node_list = Json::array();
  Shares node_shares(*this);
  for (const NodeProfile& node : nodes) {
    Json launches = Json::array();
    for (const auto& [name, average_ms] : node.launches)
      launches.push_back({{"name", name}, {"average_ms", average_ms}});
    node_list.push_back({{"name", node.name},
                         {"type", node.type},
                         {"work", node.work},
                         {"launches", launches},
                         {"first_ms", node.first_ms}});
    node_list.back().update(node_shares.to_json(node));
  }
  Json type_list = Json::array();
  Shares type_shares(*this);
  for (const auto& [sum, count] : summarize_types(*this)) {
    type_list.push_back({{"type", sum.type}, {"count", count}});
    type_list.back().update(type_shares.to_json(sum));
  }
  const RunStatistics runs(runs_ms);
  return text_of({{"device", {{"name", device.name}, {"uri", device.uri}}},
                  {"nodes", node_list},
                  {"types", type_list},
                  {"runs",
                   {{"count", runs.count},
                    {"min_ms", runs.min},
                    {"max_ms", runs.max},
                    {"mean_ms", runs.mean},
                    {"deviation_ms", runs.deviation},
                    {"times_ms", runs_ms}}}});
}

std::string Profile::to_trace() const {
  Json events = Json::array();
  events.push_back({{"ph", "M"}, {"pid", 1}, {"name", "process_name"}, {"args", {{"name", device.name}}}});
  int64_t now_ns = 0;  // whole, so that rounding cannot make one event overlap the next
  for (const Event& event : last_run) {
    const NodeProfile& node = nodes.at(event.node);
    const int64_t taken_ns = std::llround(event.milliseconds * 1e6);
    events.push_back({{"ph", "X"},
                      {"pid", 1},
                      {"tid", 1},
                      {"name", node.name},
                      {"cat", node.type},
                      {"ts", static_cast<double>(now_ns) / 1e3},
                      {"dur", static_cast<double>(taken_ns) / 1e3},
                      {"args", {{"kernel", node.launches.at(event.launch).name}, {"work", node.work}}}});
    now_ns += taken_ns;
  }
  return text_of({{"traceEvents", events}, {"displayTimeUnit", "ns"}});
}

std::string to_json(std::span<const TunedStep> steps) {
  constexpr std::array kVerdicts = {"right", "wrong", "refused"};
  Json list = Json::array();
  for (const TunedStep& step : steps) {
    Json candidates = Json::array();
    for (const TunedStep::Candidate& candidate : step.candidates) {
      const bool is_timed = candidate.verdict != TunedStep::Verdict::kRefused;
      candidates.push_back({{"launches", candidate.launches},
                            {"verdict", kVerdicts.at(static_cast<size_t>(candidate.verdict))},
                            {"ms", is_timed ? Json(candidate.milliseconds) : Json()},
                            {"note", candidate.note}});
    }
    list.push_back({{"node", step.node},
                    {"work", step.work},
                    {"occurrences", step.occurrences},
                    {"winner", step.winner},
                    {"candidates", candidates}});
  }
  return text_of(list);
}

}  // namespace pumice
