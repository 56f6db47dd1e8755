// Reads the intermediate representation back from text, by recursive descent.
#include "graph/parse.hpp"

#include <fmt/ranges.h>

#include <fast_float/fast_float.h>
#include <algorithm>
#include <cctype>
#include <charconv>
#include <cmath>
#include <map>

#include "base/check.hpp"
#include "graph/attributes.hpp"
#include "graph/verify.hpp"

namespace pumice {
namespace {

constexpr int kMaxNesting = 256;  // which bounds the stack

/// The words, numbers and punctuation of a text. Space between them means nothing.
class Tokens {
 public:
  explicit Tokens(std::string_view text) : text_(text) {}

  size_t line() const { return 1 + std::ranges::count(text_.substr(0, consumed_), '\n'); }

  bool is_next(std::string_view token) { return rest().starts_with(token); }
  bool is_letter_next() { return !rest().empty() && std::isalpha(static_cast<unsigned char>(rest()[0])) != 0; }
  bool take(std::string_view token) {
    const bool is_found = is_next(token);
    if (is_found) advance(token.size());
    return is_found;
  }
  void expect(std::string_view token) {
    if (!take(token)) refuse(fmt::format("{:?}", token));
  }
  void skip_past(char mark) {
    const size_t place = rest().find_first_of(std::string{mark, '\n'});
    if (place == std::string_view::npos || rest()[place] != mark) refuse(fmt::format("a line with {:?}", mark));
    advance(place + 1);
  }
  void expect_end() {
    if (!rest().empty()) refuse("the end");
  }

  std::string_view word() {
    const std::string_view next = rest();
    const auto is_part = [](unsigned char character) { return std::isalnum(character) != 0 || character == '_'; };
    const size_t length = std::ranges::find_if_not(next, is_part) - next.begin();
    if (length == 0) refuse("a word");
    advance(length);
    return next.substr(0, length);
  }

  template <typename Number>
  Number number() {
    const std::string_view next = rest();
    Number value{};
    const auto [end, error] = fast_float::from_chars(next.data(), next.data() + next.size(), value);
    if (error != std::errc()) refuse("a number");
    advance(end - next.data());
    return value;
  }

  /// In quotes, with the escapes that fmt writes.
  std::string quoted() {
    expect("\"");
    std::string text;
    for (char next = character(); next != '"'; next = character()) {
      next == '\\' ? append_escaped(text) : text.push_back(next);
    }
    return text;
  }

  [[noreturn]] void refuse(std::string_view expected) {
    const std::string_view next = rest();
    consumed_ = position_;
    fail<ModelError>("expected {} before {:?}", expected, next.substr(0, std::min<size_t>(next.find('\n'), 20)));
  }

 private:
  std::string_view rest() {
    for (;;) {
      position_ = std::min(text_.find_first_not_of(" \t\r\n", position_), text_.size());
      if (!text_.substr(position_).starts_with("//")) return text_.substr(position_);
      position_ = text_.find('\n', position_);
    }
  }

  void advance(size_t count) { consumed_ = position_ += count; }

  char character() {
    require<ModelError>(position_ < text_.size(), "a name has no closing quote");
    advance(1);
    return text_[position_ - 1];
  }

  void append_escaped(std::string& text) {
    const char kind = character();
    if (const size_t control = std::string_view("nrt").find(kind); control != std::string_view::npos) {
      text += "\n\r\t"[control];
      return;
    }
    const size_t width = std::string_view("xuU").find(kind);
    if (width == std::string_view::npos) {
      text += kind;
      return;
    }
    std::string digits(size_t{2} << width, 0);
    std::ranges::generate(digits, [&] { return character(); });
    uint32_t code = 0;
    std::from_chars(digits.data(), digits.data() + digits.size(), code, 16);
    // A byte stands for itself, and a code point for its bytes in UTF-8.
    const int following = kind == 'x' ? 0 : (code < 0x800 ? 1 : (code < 0x10000 ? 2 : 3));
    constexpr std::array<uint32_t, 4> kLeadingBits = {0, 0xC0, 0xE0, 0xF0};
    text += static_cast<char>(kLeadingBits.at(following) | code >> 6 * following);
    for (int i = following; i-- > 0;) text += static_cast<char>(0x80 | (code >> 6 * i & 0x3F));
  }

  std::string_view text_;
  size_t position_ = 0;
  size_t consumed_ = 0;  // where the last token ended, which is the place to blame
};

// A small type's number is looked up among its codes, since a conversion would saturate an infinity.
Scalar small_scalar(DType dtype, double value) {
  for (int code = 0; code < 1 << small_type(dtype).bits; ++code) {
    const auto byte = static_cast<std::byte>(code);
    const Scalar scalar = Scalar::load(dtype, &byte);
    const bool is_same = scalar.real() == value && std::signbit(scalar.real()) == std::signbit(value);
    if (is_same || (std::isnan(value) && std::isnan(scalar.real()))) return scalar;
  }
  return Scalar::of_real(dtype, value);
}

class Parser {
 public:
  explicit Parser(std::string_view text) : in_(text) {}

  template <typename Result>
  Result whole(Result (Parser::*part)()) try {
    Result result = (this->*part)();
    in_.expect_end();
    return result;
  } catch (const ModelError& error) {
    fail<ModelError>("line {}: {}", in_.line(), error.what());
  }

  Function function() {
    Function function;
    in_.expect("function");
    function.name = in_.quoted();
    list("(", ")", [&] { function.parameter_names.push_back(in_.quoted()); });
    in_.expect("->");
    list("(", ")", [&] { function.result_names.push_back(in_.quoted()); });
    if (in_.take("symbols")) function.symbol_count = in_.number<int>();
    while (in_.take("let")) choices_.push_back(choice());
    function.choices = choices_;
    function.body = graph();
    function.guards = std::exchange(function.body.guards, {});
    require<ModelError>(function.parameter_names.size() == function.body.parameter_count &&
                            function.result_names.size() == function.body.results.size(),
                        "the function's names do not match its body");
    return function;
  }

  Graph graph() {
    require<ModelError>(++depth_ <= kMaxNesting, "it nests more than {} deep", kMaxNesting);
    Graph graph;
    Labels labels;
    while (in_.take("assume")) graph.guards.push_back(guard());
    while (in_.take("%")) {
      const std::string_view label = in_.word();
      in_.expect("=");
      add_node(graph, labels);
      require<ModelError>(labels.emplace(label, graph.nodes.size() - 1).second, "%{} is defined twice", label);
    }
    in_.expect("return");
    if (in_.is_next("%")) separated([&] { graph.results.push_back(ref(graph, labels)); });
    --depth_;
    return graph;
  }

 private:
  using Labels = std::map<std::string_view, uint32_t>;

  void separated(const auto& item) {
    item();
    while (in_.take(",")) item();
  }

  void list(std::string_view open, std::string_view close, const auto& item) {
    in_.expect(open);
    if (!in_.is_next(close)) separated(item);
    in_.expect(close);
  }

  // Sizes

  Size symbol(std::string_view name) {
    const int index = Tokens(name.substr(1)).number<int>();
    if (name[0] == 's') return Size::symbol(index);
    if (name[0] == 'n') return Size::symbol_from_zero(index);
    if (name[0] == 'v') return Size::symbol_in(index, {INT64_MIN, INT64_MAX});
    require<ModelError>(name[0] == 'c' && index < std::ssize(choices_), "{} is no symbol", name);
    return choices_[index].symbol(index);
  }

  Size factor() {
    if (!in_.is_letter_next()) return in_.number<int64_t>();
    const std::string_view name = in_.word();
    if (name != "min" && name != "max" && name != "floordiv") return symbol(name);
    require<ModelError>(++depth_ <= kMaxNesting, "it nests more than {} deep", kMaxNesting);
    const Size left = after("(");
    const Size right = after(",");
    in_.expect(")");
    --depth_;
    if (name == "floordiv") return floor_div(left, right);
    return name == "min" ? min(left, right) : max(left, right);
  }

  // A minus sign belongs to the number that follows it, as in `s0-1*s1-2`.
  Size size() {
    std::vector<Size> terms;
    while (terms.empty() || in_.take("+") || in_.is_next("-")) {
      Size& product = terms.emplace_back(factor());
      while (in_.take("*")) product = product * factor();
    }
    return sum_of(terms);
  }

  Size after(std::string_view token) {
    in_.expect(token);
    return size();
  }

  Guard guard() {
    const Size left = size();
    if (in_.take("==")) return {Guard::Kind::kEqual, left, size()};
    if (in_.take("broadcasts to")) return {Guard::Kind::kBroadcasts, left, size()};
    return {Guard::Kind::kAtMost, left, after("<=")};
  }

  Choice choice() {
    in_.expect(fmt::format("c{}", choices_.size()));
    in_.expect("=");
    Choice choice = in_.take("broadcast")
                        ? Choice{Choice::Kind::kBroadcast, after("("), after(",")}
                        : Choice{Choice::Kind::kAtMost, after("choose("), after("<="), after(","), after(",")};
    in_.expect(")");
    return choice;
  }

  // Attributes

  Scalar scalar(DType dtype) {
    if (is_small(dtype)) return small_scalar(dtype, in_.number<float>());
    if (is_float(dtype))
      return Scalar::of_real(dtype, dtype == DType::kF64 ? in_.number<double>() : in_.number<float>());
    return Scalar::of_integer(
        dtype, dtype == DType::kU64 ? static_cast<int64_t>(in_.number<uint64_t>()) : in_.number<int64_t>());
  }

  Literal elements(const TensorType& type) {
    require<ModelError>(is_static(type.shape), "a constant cannot be {}", type);
    const int64_t count = element_count(type.shape).constant();
    require<ModelError>(count >= 0 && count <= kMaxElements, "a constant cannot be {}", type);
    std::vector<std::byte> bytes;
    const auto append = [&](Scalar element) {
      bytes.resize(bytes.size() + size_of(type.dtype));
      element.store(&bytes[bytes.size() - size_of(type.dtype)]);
    };
    if (in_.take("{...}")) {
      for (int64_t i = 0; i < count; ++i)
        append(Scalar::of_real(type.dtype, static_cast<double>(type.dtype == DType::kBool ? 1 - i % 2 : 1 + i % 7)));
    } else if (in_.is_next("{")) {
      list("{", "}", [&] { append(scalar(type.dtype)); });
    }
    return {type.dtype, to_constants(type.shape), std::move(bytes)};
  }

  template <typename T>
  T known(std::optional<T> (*named)(std::string_view), std::string_view kind) {
    const std::string_view name = in_.word();
    const std::optional<T> value = named(name);
    if (!value) fail<ModelError>("{} is no {}", name, kind);
    return *value;
  }

  void read(Size& value) { value = size(); }
  void read(DType& dtype) { dtype = known(dtype_named, "element type"); }
  void read(ScalarOp& op) { op = known(scalar_op_named, "scalar function"); }
  void read(Literal& literal) { literal = elements(as<TensorType>()); }
  void read(TensorType& type) { type = {as<DType>(), as<Shape>()}; }
  void read(bool& flag) {
    flag = in_.take("true");
    if (!flag) in_.expect("false");
  }
  void read(op::Gather::Bounds& bounds) {
    const auto* name = std::ranges::find(kBoundsNames, in_.word());
    require<ModelError>(name != kBoundsNames.end(), "bounds are checked or clamped");
    bounds = static_cast<op::Gather::Bounds>(name - kBoundsNames.begin());
  }
  void read(const BlockType*& type) {
    type = find_block_type(in_.word());
    require<ModelError>(type != nullptr, "that is no block type");
  }
  template <typename T>
  void read(std::optional<T>& value) {
    value = as<T>();
  }
  template <typename T>
  void read(std::vector<T>& items) {
    items.clear();
    list("[", "]", [&] { items.push_back(as<T>()); });
  }
  template <typename T>
  void read(T& value) {
    if constexpr (std::is_arithmetic_v<T>) {
      value = in_.number<T>();
    } else {
      list("{", "}", [&] { read_member(value); });
    }
  }

  template <typename Record>
  void read_member(Record& record) {
    const std::string_view name = in_.word();
    in_.expect("=");
    bool is_known = false;
    const auto field = [&](const char* key, auto& member) {
      if (key != name) return;
      read(member);
      is_known = true;
    };
    describe(record, field);
    require<ModelError>(is_known, "there is no attribute named {}", name);
  }

  template <typename T>
  T as() {
    T value = blank<T>();
    read(value);
    return value;
  }

  // The attributes that `is_shown_by_type` names.
  template <typename Record>
  static void take_from_type(Record& record, const TensorType& type, size_t position) {
    const auto field = [&]<typename T>(std::string_view key, T& member) {
      if (!is_shown_by_type(key)) return;
      if constexpr (std::is_same_v<T, int>) member = static_cast<int>(position);
      if constexpr (std::is_same_v<T, TensorType>) member = type;
      if constexpr (std::is_same_v<T, DType>) member = type.dtype;
      if constexpr (std::is_same_v<T, Shape>) member = type.shape;
      if constexpr (std::is_same_v<T, Size>) member = element_count(type.shape);
      if constexpr (std::is_same_v<T, std::vector<int64_t>>) {
        require<ModelError>(is_static(type.shape), "a constant cannot be {}", type);
        member = to_constants(type.shape);
      }
    };
    describe(record, field);
  }

  template <typename Kind>
  Kind attributes(const TensorType& type, size_t position) {
    if constexpr (std::is_same_v<Kind, op::Constant>) {
      return {elements(type)};
    } else if constexpr (std::is_same_v<Kind, op::Dequantize>) {
      auto literal = std::make_shared<const QuantizedLiteral>(attributes<QuantizedLiteral>(type, position));
      require<ModelError>(is_consistent(*literal), "the parts of the quantised constant do not fit together");
      return {std::move(literal)};
    } else if constexpr (std::is_same_v<Kind, op::Sizes>) {
      op::Sizes sizes{type, {}};
      list("{", "}", [&] { sizes.values.push_back(size()); });
      return sizes;
    } else {
      Kind record = in_.is_next("{") ? as<Kind>() : blank<Kind>();
      take_from_type(record, type, position);
      return record;
    }
  }

  template <typename... Kinds>
  Primitive primitive(const TensorType& type, size_t position, std::type_identity<std::variant<Kinds...>> /*kinds*/) {
    const std::string_view name = in_.word();
    if (const std::optional<ScalarOp> op = scalar_op_named(name)) return op::Elementwise{*op, type.dtype};
    Primitive found;
    const bool is_known = (... || (name == Kinds::kName && (found = attributes<Kinds>(type, position), true)));
    require<ModelError>(is_known, "{} is no primitive", name);
    return found;
  }

  // Nodes

  Ref ref(const Graph& graph, const Labels& labels) {
    in_.expect("%");
    const std::string_view label = in_.word();
    const auto node = labels.find(label);
    require<ModelError>(node != labels.end(), "%{} is not defined", label);
    const uint32_t result = in_.take(".") ? in_.number<uint32_t>() : 0;
    require<ModelError>(result < graph.nodes[node->second].types.size(), "%{} has no result {}", label, result);
    return {node->second, result};
  }

  // The attributes come first, but can be read only once the type is known.
  std::vector<TensorType> types_ahead() {
    const Tokens start = in_;
    in_.skip_past(':');
    std::vector<TensorType> types;
    separated([&] { types.push_back(as<TensorType>()); });
    in_ = start;
    return types;
  }

  void add_node(Graph& graph, const Labels& labels) {
    Node node;
    node.types = types_ahead();
    node.primitive = primitive(node.types[0], graph.nodes.size(), std::type_identity<Primitive>());
    list("(", ")", [&] { node.operands.push_back(ref(graph, labels)); });
    in_.expect(":");
    separated([&] { as<TensorType>(); });
    if (in_.take("#")) node.name = in_.quoted();
    while ((node.as<op::If>() || node.as<op::While>()) && in_.take("{")) {
      node.regions.push_back(this->graph());
      in_.expect("}");
    }

    std::vector<const TensorType*> operands;
    operands.reserve(node.operands.size());
    for (const Ref operand : node.operands) operands.push_back(&graph.type(operand));
    const std::vector<TensorType> inferred = infer_types(node.primitive, operands, node.regions);
    require<ModelError>(inferred == node.types, "the node gives {}", fmt::join(inferred, ", "));
    if (node.as<op::Parameter>())
      require<ModelError>(graph.parameter_count++ == graph.nodes.size(), "a parameter follows another node");
    graph.nodes.push_back(std::move(node));
  }

  Tokens in_;
  std::vector<Choice> choices_;
  int depth_ = 0;
};

}  // namespace

Function parse_function(std::string_view text) { return Parser(text).whole(&Parser::function); }

Graph parse_graph(std::string_view text) { return Parser(text).whole(&Parser::graph); }

}  // namespace pumice
