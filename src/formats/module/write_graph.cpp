// Writes a graph as a module file stores it.
#include <bit>
#include <map>

#include "base/check.hpp"
#include "formats/module/graphs.hpp"
#include "graph/attributes.hpp"

namespace pumice::module_file {
namespace {

/// A list in which nothing repeats.
class Table {
 public:
  Json index_of(const Json& entry) {
    const auto [place, is_new] = places_.try_emplace(entry, entries_.size());
    if (is_new) entries_.push_back(entry);
    return std::to_string(place->second);
  }
  Json finish() const { return json_array(entries_); }

 private:
  std::map<Json, size_t> places_;
  std::vector<Json> entries_;
};

class GraphWriter {
 public:
  GraphWriter(const Function& function, ContainerWriter& container) : function_(function), container_(container) {}

  // The reader works out the sizes in the order of their table, each when it is first needed. So they are listed in the
  // order of their use, and a guard that must wait for a size to be read comes after the body.
  Json document() {
    std::vector<Guard> early;
    std::vector<Guard> late;
    for (const Guard& guard : function_.guards)
      (is_of_the_call(guard.left) && is_of_the_call(guard.right) ? early : late).push_back(guard);
    Members members = {{"guards", write(early)}};
    members.emplace_back("body", json_object(members_of_body(function_.body)));
    members.emplace_back("later_guards", write(late));
    members.emplace_back("sizes", sizes_.finish());
    members.emplace_back("types", types_.finish());
    return json_object(members);
  }

 private:
  bool is_of_the_call(const Size& size) const {
    bool is_so = true;
    for_each_symbol(size, [&](int symbol) { is_so = is_so && symbol >= 0 && symbol < function_.symbol_count; });
    return is_so;
  }

  static Json write(int number) { return std::to_string(number); }
  static Json write(int64_t number) { return std::to_string(number); }
  static Json write(bool flag) { return flag ? "true" : "false"; }
  static Json write(float number) { return std::to_string(std::bit_cast<uint32_t>(number)); }
  static Json write(DType dtype) { return json_text(name_of(dtype)); }
  static Json write(ScalarOp op) { return json_text(info(op).name); }
  static Json write(op::Gather::Bounds bounds) { return json_text(kBoundsNames.at(static_cast<size_t>(bounds))); }
  static Json write(const BlockType* type) { return type != nullptr ? json_text(type->name) : "null"; }
  static Json write(Ref ref) { return fmt::format("[{},{}]", ref.node, ref.result); }
  Json write(const Literal& literal) { return json_literal(literal, container_); }
  Json write(const std::shared_ptr<const QuantizedLiteral>& literal) { return write(*literal); }

  template <typename T>
  Json write(const std::optional<T>& value) {
    return value ? write(*value) : "null";
  }
  template <typename T>
  Json write(const std::vector<T>& items) {
    return json_array(items, [&](const T& item) { return write(item); });
  }
  template <typename Record>
  Json write(const Record& record) {
    return json_object(members_of(record));
  }

  template <typename Record>
  Members members_of(Record record) {
    Members members;
    const auto field = [&](const char* key, const auto& value) { members.emplace_back(key, write(value)); };
    describe(record, field);
    return members;
  }

  Json expression(const Members& members) { return json_object({{"size", sizes_.index_of(json_object(members))}}); }
  Json apply(std::string_view op, const Json& left, const Json& right) {
    return expression({{"op", json_text(op)}, {"left", left}, {"right", right}});
  }

  // Writes all the choices up to this one, in order, so that a long chain of them takes no deep recursion.
  Json choice(size_t position) {
    while (choices_.size() <= position) {
      const auto& [kind, left, right, likely, otherwise] = function_.choices[choices_.size()];
      const bool is_broadcast = kind == Choice::Kind::kBroadcast;
      Members members = {
          {"op", json_text(is_broadcast ? "broadcast" : "choose")}, {"left", write(left)}, {"right", write(right)}};
      if (!is_broadcast) members.insert(members.end(), {{"likely", write(likely)}, {"otherwise", write(otherwise)}});
      choices_.push_back(expression(members));
    }
    return choices_[position];
  }

  Json write(const Size::Atom& atom) {
    using Kind = Size::Atom::Kind;
    if (atom.kind == Kind::kSymbol && atom.symbol < 0) return choice(-1 - atom.symbol);
    if (atom.kind == Kind::kSymbol) return expression({{"op", json_text("symbol")}, {"index", write(atom.symbol)}});
    const Json left = write(atom.left);
    const Json right = write(atom.right);
    return apply(atom.kind == Kind::kFloorDiv ? "floor_div" : (atom.kind == Kind::kMin ? "min" : "max"), left, right);
  }

  // Halving keeps the partial sums, which a reader must hold, from taking quadratic room.
  Json sum(std::span<const Size::Term> terms) {
    if (terms.size() > 1) {
      const Json left = sum(terms.first(terms.size() / 2));
      return apply("add", left, sum(terms.subspan(terms.size() / 2)));
    }
    Json product = write(terms[0].coefficient);
    for (const Size::Atom& atom : terms[0].factors)
      product = product == "1" ? write(atom) : apply("mul", product, write(atom));
    return product;
  }

  // As operations on two sizes, so that the normal form stays free to change.
  Json write(const Size& size) {
    if (size.is_constant()) return write(size.constant());
    return size.addend() == 0 ? sum(size.terms()) : apply("add", write(size.addend()), sum(size.terms()));
  }

  Json write(const TensorType& type) {
    return types_.index_of(json_object({{"dtype", write(type.dtype)}, {"shape", write(type.shape)}}));
  }

  Json write(const Guard& guard) {
    return json_object({{"op", json_text(kGuardNames.at(static_cast<size_t>(guard.kind)))},
                        {"left", write(guard.left)},
                        {"right", write(guard.right)}});
  }

  Json write(const Node& node) {
    require<UnsupportedError>(!node.as<op::Callback>(), "a function that calls back to the host cannot be saved");
    Members members = std::visit(
        [&](const auto& kind) {
          Members attributes = members_of(kind);
          attributes.emplace(attributes.begin(), "op", json_text(kind.kName));
          return attributes;
        },
        node.primitive);
    if (!node.operands.empty()) members.emplace_back("operands", write(node.operands));
    if (!node.regions.empty()) members.emplace_back("regions", write(node.regions));
    members.emplace_back("types", write(node.types));
    if (!node.name.empty()) members.emplace_back("name", json_text(node.name));
    return json_object(members);
  }

  Members members_of_body(const Graph& graph) {
    require<UnsupportedError>(++depth_ <= kMaxRegionDepth, "regions nest more than {} deep", kMaxRegionDepth);
    const Json nodes = json_array(graph.nodes, [&](const Node& node) { return write(node); });
    --depth_;
    return {{"nodes", nodes}, {"results", write(graph.results)}};
  }

  Json write(const Graph& region) {
    const Json guards = write(region.guards);
    Members members = members_of_body(region);
    if (!region.guards.empty()) members.emplace_back("guards", guards);
    return json_object(members);
  }

  const Function& function_;
  ContainerWriter& container_;
  std::vector<Json> choices_;
  Table sizes_;
  Table types_;
  int depth_ = 0;
};

}  // namespace

Json write_graph(const Function& function, ContainerWriter& container) {
  return GraphWriter(function, container).document();
}

}  // namespace pumice::module_file
