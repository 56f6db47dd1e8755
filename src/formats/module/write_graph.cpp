// Writes a graph as a module file stores it.
#include <bit>
#include <map>

#include "base/check.hpp"
#include "formats/module/attributes.hpp"
#include "formats/module/graphs.hpp"

namespace pumice::module_file {
namespace {

constexpr int kMaxFactors = 4096;

void count_factors(const Size& size, int& count) {
  for (const Size::Term& term : size.terms()) {
    for (const Size::Atom& atom : term.factors) {
      require<UnsupportedError>(++count <= kMaxFactors, "a size has more than {} factors", kMaxFactors);
      count_factors(atom.left, count);
      count_factors(atom.right, count);
    }
  }
}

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
  explicit GraphWriter(ContainerWriter& container) : container_(container) {}

  Json document(const Function& function) {
    const Json guards = write(function.guards);
    const Json body = write(function.body);
    return json_object({{"sizes", sizes_.finish()}, {"types", types_.finish()}, {"guards", guards}, {"body", body}});
  }

 private:
  static Json write(int number) { return std::to_string(number); }
  static Json write(int64_t number) { return std::to_string(number); }
  static Json write(bool flag) { return flag ? "true" : "false"; }
  static Json write(float number) { return std::to_string(std::bit_cast<uint32_t>(number)); }
  static Json write(DType dtype) { return json_text(name_of(dtype)); }
  static Json write(ScalarOp op) { return json_text(info(op).name); }
  static Json write(op::Gather::Bounds bounds) { return json_text(kBoundsNames.at(static_cast<size_t>(bounds))); }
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

  Json write(const Size::Atom& atom) {
    using Kind = Size::Atom::Kind;
    if (atom.kind == Kind::kSymbol) return expression({{"op", json_text("symbol")}, {"index", write(atom.symbol)}});
    const Json left = write(atom.left);
    const Json right = write(atom.right);
    return apply(atom.kind == Kind::kFloorDiv ? "floor_div" : (atom.kind == Kind::kMin ? "min" : "max"), left, right);
  }

  // As operations on two sizes, so that the normal form stays free to change.
  Json write(const Size& size) {
    require_small(size);
    const auto join = [&](std::string_view op, int64_t identity, const Json& left, const Json& right) {
      return left == write(identity) ? right : apply(op, left, right);
    };
    Json sum = write(size.addend());
    for (const Size::Term& term : size.terms()) {
      Json product = write(term.coefficient);
      for (const Size::Atom& atom : term.factors) product = join("mul", 1, product, write(atom));
      sum = join("add", 0, sum, product);
    }
    return sum;
  }

  Json write(const TensorType& type) {
    return types_.index_of(json_object({{"dtype", write(type.dtype)}, {"shape", write(type.shape)}}));
  }

  Json write(const Guard& guard) {
    return json_object({{"op", json_text(guard.kind == Guard::Kind::kEqual ? "equal" : "at_most")},
                        {"left", write(guard.left)},
                        {"right", write(guard.right)}});
  }

  Json write(const Node& node) {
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

  Json write(const Graph& graph) {
    require<UnsupportedError>(++depth_ <= kMaxRegionDepth, "regions nest more than {} deep", kMaxRegionDepth);
    const Json nodes = json_array(graph.nodes, [&](const Node& node) { return write(node); });
    --depth_;
    return json_object({{"nodes", nodes}, {"results", write(graph.results)}});
  }

  ContainerWriter& container_;
  Table sizes_;
  Table types_;
  int depth_ = 0;
};

}  // namespace

void require_small(const Size& size) {
  int count = 0;
  count_factors(size, count);
}

Json write_graph(const Function& function, ContainerWriter& container) {
  return GraphWriter(container).document(function);
}

}  // namespace pumice::module_file
