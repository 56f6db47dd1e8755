// The fused graph as a picture.
#include "cli/drawing.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "base/text.hpp"

namespace pumice::cli {
namespace {

using diagnostics::Diagram;

// In the order of Diagram::Kind.
constexpr std::array<std::string_view, 3> kFills = {"#e6e6e6", "#cfe2f7", "#fdf3d3"};

constexpr size_t kMaxLabelBytes = 52;
constexpr int kBoxWidth = 360;
constexpr int kBoxHeight = 44;
constexpr int kGap = 28;
// An edge that skips rows runs down a lane of its own, left of the boxes.
constexpr int kLaneWidth = 10;

// Both formats take XML's entities. Only ASCII is left, so the text is valid whatever bytes the name has.
std::string label(std::string_view text) {
  std::string plain = printable(text);
  if (plain.size() > kMaxLabelBytes) plain = "..." + plain.substr(plain.size() - kMaxLabelBytes + 3);
  std::string escaped;
  for (const char character : plain) {
    const bool is_special = std::string_view("&<>\"\\").find(character) != std::string_view::npos;
    if (static_cast<unsigned char>(character) >= 0x80) {
      escaped += '?';
    } else {
      escaped += is_special ? fmt::format("&#{};", static_cast<int>(character)) : std::string(1, character);
    }
  }
  return escaped;
}

struct Place {
  int row = 0;
  int column = 0;

  int middle() const { return column * (kBoxWidth + kGap) + kBoxWidth / 2; }
  int top() const { return row * (kBoxHeight + kGap); }
};

// Each box is one row below the lowest of its sources. One with none sits just above its first reader.
std::vector<Place> lay_out(const Diagram& diagram) {
  std::vector<Place> places(diagram.boxes.size());
  std::vector<int> first_reader(places.size(), INT32_MAX);
  for (size_t box = 0; box < places.size(); ++box) {
    const std::set<size_t>& sources = diagram.boxes[box].sources;
    for (const size_t source : sources) places[box].row = std::max(places[box].row, places[source].row + 1);
    for (const size_t source : sources) first_reader[source] = std::min(first_reader[source], places[box].row);
  }
  std::vector<int> taken(places.size());
  for (const bool has_sources : {true, false}) {
    for (size_t box = 0; box < places.size(); ++box) {
      if (diagram.boxes[box].sources.empty() == has_sources) continue;
      if (!has_sources && first_reader[box] != INT32_MAX) places[box].row = first_reader[box] - 1;
      places[box].column = taken[places[box].row]++;
    }
  }
  return places;
}

// For each box, the lane that its long edges share, counted from 1, or 0.
std::vector<int> choose_lanes(const Diagram& diagram, const std::vector<Place>& places) {
  std::vector<int> last_row(places.size());
  for (size_t box = 0; box < places.size(); ++box) {
    for (const size_t source : diagram.boxes[box].sources)
      last_row[source] = std::max(last_row[source], places[box].row);
  }
  std::vector<int> lanes(places.size());
  std::vector<int> busy_until;
  for (size_t box = 0; box < places.size(); ++box) {
    if (last_row[box] <= places[box].row + 1) continue;
    const size_t lane =
        std::ranges::find_if(busy_until, [&](int row) { return row <= places[box].row; }) - busy_until.begin();
    if (lane == busy_until.size()) busy_until.push_back(0);
    busy_until[lane] = last_row[box];
    lanes[box] = static_cast<int>(lane) + 1;
  }
  return lanes;
}

std::string path_between(Place from, Place to, int lane) {
  const int bottom = from.top() + kBoxHeight;
  if (to.row == from.row + 1) return fmt::format("M{} {}L{} {}", from.middle(), bottom, to.middle(), to.top());
  const int aside = kBoxWidth / 4;
  return fmt::format("M{} {}v{}H{}V{}H{}V{}", from.middle() - aside, bottom, kGap / 4, -lane * kLaneWidth,
                     to.top() - kGap / 2, to.middle() - aside, to.top());
}

}  // namespace

std::string to_dot(const Diagram& diagram) {
  std::string text = "digraph model {\n  node [shape=box, style=\"rounded,filled\", fontname=\"sans-serif\"];\n";
  for (size_t box = 0; box < diagram.boxes.size(); ++box) {
    const auto& [kind, title, detail, sources] = diagram.boxes[box];
    text += fmt::format("  n{} [label=<{}<br/>{}>, fillcolor=\"{}\"];\n", box, label(title), label(detail),
                        kFills.at(static_cast<size_t>(kind)));
    for (const size_t source : sources) text += fmt::format("  n{} -> n{};\n", source, box);
  }
  return text + "}\n";
}

std::string to_svg(const Diagram& diagram) {
  const std::vector<Place> places = lay_out(diagram);
  const std::vector<int> lanes = choose_lanes(diagram, places);
  std::string shapes;
  int left = 0;
  int right = 0;
  int bottom = 0;
  for (size_t box = 0; box < places.size(); ++box) {
    const auto& [kind, title, detail, sources] = diagram.boxes[box];
    const Place place = places[box];
    for (const size_t source : sources) {
      shapes += fmt::format(R"svg(<path d="{}" fill="none" stroke="#666" marker-end="url(#tip)"/>)svg"
                            "\n",
                            path_between(places[source], place, lanes[source]));
    }
    shapes += fmt::format(
        R"svg(<g transform="translate({} {})"><rect x="{}" width="{}" height="{}" rx="6" fill="{}" stroke="#666"/>)svg"
        R"(<text y="18" font-weight="bold">{}</text><text y="35">{}</text></g>)"
        "\n",
        place.middle(), place.top(), -kBoxWidth / 2, kBoxWidth, kBoxHeight, kFills.at(static_cast<size_t>(kind)),
        label(title), label(detail));
    left = std::min(left, -lanes[box] * kLaneWidth);
    right = std::max(right, place.middle() + kBoxWidth / 2);
    bottom = std::max(bottom, place.top() + kBoxHeight);
  }
  return fmt::format(R"(<svg xmlns="http://www.w3.org/2000/svg" width="{2}" height="{3}" viewBox="{0} {1} {2} {3}" )"
                     R"(font-family="monospace" font-size="11" text-anchor="middle">)"
                     "\n"
                     R"(<marker id="tip" markerWidth="7" markerHeight="6" refX="7" refY="3" orient="auto">)"
                     R"(<path d="M0 0L7 3L0 6z" fill="#666"/></marker>)"
                     "\n"
                     R"(<rect x="{0}" y="{1}" width="{2}" height="{3}" fill="white"/>)"
                     "\n{4}</svg>\n",
                     left - kGap, -kGap, right - left + 2 * kGap, bottom + 2 * kGap, shapes);
}

}  // namespace pumice::cli
