// Reading the operations of one function, in the generic syntax and in each operator's own.
#include "formats/stablehlo/operations.hpp"

#include <algorithm>
#include <utility>

#include "base/activity.hpp"
#include "base/check.hpp"
#include "formats/stablehlo/attributes.hpp"
#include "formats/stablehlo/operator_table.hpp"

namespace pumice::stablehlo {
namespace {

using Kind = Attribute::Kind;

// Where an operator's own syntax has another name for an attribute. A bare word has the empty name.
struct Alias {
  std::string_view operation;
  std::string_view custom;
  std::string_view generic;
};
constexpr auto kAliases = std::to_array<Alias>({
    {"broadcast", "sizes", "broadcast_sizes"},
    {"broadcast_in_dim", "dims", "broadcast_dimensions"},
    {"compare", "", "comparison_direction"},
    {"compare", "", "compare_type"},
    {"composite", "", "name"},
    {"concatenate", "dim", "dimension"},
    {"custom_call", "", "call_target_name"},
    {"dynamic_broadcast_in_dim", "dims", "broadcast_dimensions"},
    {"dynamic_iota", "dim", "iota_dimension"},
    {"dynamic_slice", "sizes", "slice_sizes"},
    {"fft", "length", "fft_length"},
    {"fft", "type", "fft_type"},
    {"func.call", "", "callee"},
    {"get_dimension_size", "dim", "dimension"},
    {"iota", "dim", "iota_dimension"},
    {"pad", "high", "edge_padding_high"},
    {"pad", "interior", "interior_padding"},
    {"pad", "low", "edge_padding_low"},
    {"reverse", "dims", "dimensions"},
    {"rng", "distribution", "rng_distribution"},
    {"rng_bit_generator", "algorithm", "rng_algorithm"},
    {"transpose", "dims", "permutation"},
    {"convolution", "lhs_dilate", "lhs_dilation"},
    {"convolution", "pad", "padding"},
    {"convolution", "reverse", "window_reversal"},
    {"convolution", "rhs_dilate", "rhs_dilation"},
    {"convolution", "stride", "window_strides"},
});

std::string_view short_name(const Operation& operation) {
  constexpr std::string_view kDialect = "stablehlo.";
  return std::string_view(operation.name).substr(operation.name.starts_with(kDialect) ? kDialect.size() : 0);
}

// MHLO is what StableHLO was forked from, and frameworks still leave some of it.
std::string canonical_name(std::string name) {
  if (name.starts_with("mhlo.")) return name.replace(0, 4, "stablehlo");
  return name == "return" || name == "call" ? "func." + name : name;
}

bool is_return(const Operation& operation) {
  return operation.name == "func.return" || operation.name == "stablehlo.return" || operation.name == "sdy.return";
}

void set(Operation& operation, std::string_view key, Attribute value) {
  const auto* alias = std::ranges::find_if(kAliases, [&](const Alias& known) {
    return known.custom == key && known.operation == short_name(operation) && !operation.attributes.find(known.generic);
  });
  value.key = alias == kAliases.end() ? key : alias->generic;
  operation.attributes.items.push_back(std::move(value));
}

Attribute integer_attribute(int64_t value) { return {.kind = Kind::kInteger, .integer = value}; }

void spread_dimension_numbers(Operation& operation) {
  std::vector<Attribute>& entries = operation.attributes.items;
  const auto numbers =
      std::ranges::find_if(entries, [](const Attribute& entry) { return entry.key.ends_with("dimension_numbers"); });
  if (numbers == entries.end()) return;
  for (Attribute& member : std::exchange(numbers->items, {})) entries.push_back(std::move(member));
}

}  // namespace

std::string read_location(Scanner& scanner) {
  const size_t before = scanner.offset();
  if (!scanner.accept_word("loc") || scanner.peek() != '(') return scanner.seek(before), "";
  const size_t start = scanner.offset();
  scanner.expect("(");
  if (scanner.accept_word("fused")) scanner.accept("[");
  std::string name = scanner.peek() == '#'   ? '#' + scanner.name_after('#')
                     : scanner.peek() == '"' ? scanner.string()
                                             : "";
  if (scanner.peek() == ':') name.clear();  // that was a file's
  scanner.seek(start);
  scanner.skip_brackets();
  return name;
}

BodyReader::Declarations BodyReader::read_declarations() {
  Declarations declarations;
  scanner_.expect("(");
  scanner_.list(")", [&] {
    Declaration& declared = declarations.emplace_back();
    if (scanner_.peek() == '%') {  // a function with no body has only the types
      declared.name = scanner_.name_after('%');
      scanner_.expect(":");
    }
    declared.type = read_type(scanner_);
    if (scanner_.peek() == '{') declared.attributes = read_attribute(scanner_);
    declared.location = read_location(scanner_);
  });
  return declarations;
}

void BodyReader::define(const std::string& name, std::span<const Type> types, std::vector<ValueNumber>& numbers) {
  if (!values_.emplace(name, Group{static_cast<ValueNumber>(types_.size()), types.size()}).second)
    scanner_.fail(fmt::format("the value {:?} is defined twice", '%' + name));
  open_.back().names.push_back(name);
  for (const Type& type : types) {
    numbers.push_back(static_cast<ValueNumber>(types_.size()));
    types_.push_back(type);
  }
}

ValueNumber BodyReader::read_operand() {
  const size_t start = scanner_.offset();
  const auto group = values_.find(scanner_.name_after('%'));
  const auto index = static_cast<size_t>(scanner_.accept("#") ? scanner_.integer() : 0);
  if (group == values_.end() || index >= group->second.count) {
    scanner_.seek(start);
    scanner_.expected("a value that has been defined");
  }
  const auto number = static_cast<ValueNumber>(group->second.first + index);
  for (auto region = open_.rbegin(); region != open_.rend() && number < region->first; ++region)
    region->captures.push_back(number);
  return number;
}

Region BodyReader::read_region(Declarations& arguments) {
  const Scanner::Level level(scanner_);
  Region region;
  open_.push_back({static_cast<ValueNumber>(types_.size())});
  scanner_.expect("{");
  if (scanner_.peek() == '^') {
    scanner_.name_after('^');
    if (scanner_.peek() == '(') std::ranges::move(read_declarations(), std::back_inserter(arguments));
    scanner_.expect(":");
  }
  for (const Declaration& argument : arguments) define(argument.name, {&argument.type, 1}, region.arguments);
  for (;;) {
    if (scanner_.peek() == '}') scanner_.fail("the region ends without a return");
    Operation operation = read_operation();
    if (is_return(operation)) {
      region.results = std::move(operation.operands);
      break;
    }
    region.operations.push_back(std::move(operation));
  }
  scanner_.expect("}");

  for (const std::string& name : open_.back().names) values_.erase(name);
  region.captures = std::move(open_.back().captures);
  open_.pop_back();
  std::ranges::sort(region.captures);
  region.captures.erase(std::ranges::unique(region.captures).begin(), region.captures.end());
  return region;
}

Operation BodyReader::read_operation() {
  check_cancelled();
  Operation operation{.position = scanner_.position()};
  const size_t start = scanner_.offset();
  std::vector<std::pair<std::string, size_t>> groups;
  size_t count = 0;
  if (scanner_.peek() == '%') {
    scanner_.list("=", [&] {
      std::string name = scanner_.name_after('%');
      const int64_t size = scanner_.accept(":") ? scanner_.integer() : 1;
      if (size < 1 || size > INT32_MAX) scanner_.fail("a name must stand for one value or more");
      count += groups.emplace_back(std::move(name), size).second;
    });
  }

  const bool is_generic = scanner_.peek() == '"';
  if (!is_generic && !scanner_.is_at_word()) scanner_.expected("an operation");
  const size_t name_start = scanner_.offset();
  operation.name = canonical_name(is_generic ? scanner_.string() : std::string(scanner_.word()));
  if (operation.name.find('.') == std::string::npos) scanner_.seek(name_start), scanner_.expected("an operation");
  std::vector<Type> types;
  try {
    types = is_generic ? read_generic(operation) : read_custom(operation, count);
  } catch (const ModelError&) {
    if (is_generic || is_return(operation) || find_operator(operation.name)) throw;
    scanner_.seek(name_start);  // its syntax is its own, so it cannot even be skipped
    scanner_.refuse(fmt::format("the operator {}", operation.name));
  }
  spread_dimension_numbers(operation);
  operation.label = read_location(scanner_);

  const size_t end = scanner_.offset();
  scanner_.seek(start);
  if (groups.empty() && !types.empty()) groups.emplace_back(fmt::format(" {}", types_.size()), count = types.size());
  if (count != types.size()) scanner_.fail(fmt::format("{} results are named, but {} have types", count, types.size()));
  for (const auto& [name, size] : groups)
    define(name, std::span(types).subspan(operation.results.size(), size), operation.results);
  scanner_.seek(end);
  return operation;
}

std::vector<Type> BodyReader::read_generic(Operation& operation) {
  scanner_.expect("(");
  scanner_.list(")", [&] { operation.operands.push_back(read_operand()); });
  if (scanner_.accept("<{")) {
    read_entries(scanner_, "}", operation.attributes);
    scanner_.expect(">");
  }
  if (scanner_.accept("(")) {
    scanner_.list(")", [&] {
      Declarations arguments;
      operation.regions.push_back(read_region(arguments));
    });
  }
  if (scanner_.accept("{")) read_entries(scanner_, "}", operation.attributes);
  scanner_.expect(":");
  if (scanner_.peek() != '(') scanner_.expected("the types of the operands, in parentheses");
  return read_signature(operation, 0);
}

void BodyReader::check_operands(const Operation& operation, std::span<const Type> declared) {
  require<ModelError>(declared.size() == operation.operands.size(), "{}: there are {} operands, but types for {}",
                      operation.position, operation.operands.size(), declared.size());
  for (size_t i = 0; i < declared.size(); ++i) {
    const Type& type = types_[operation.operands[i]];
    require<ModelError>(are_compatible(type, declared[i]), "{}: operand {} is {}, but is used as {}",
                        operation.position, i, type, declared[i]);
  }
}

// `(operands) -> results`, or a bare list that ends with the results' types.
std::vector<Type> BodyReader::read_signature(const Operation& operation, size_t result_count) {
  const bool is_functional = scanner_.peek() == '(';
  std::vector<Type> types = read_types(scanner_);
  while (!is_functional && scanner_.accept(",")) types.push_back(read_type(scanner_));
  if (is_functional) scanner_.expect("->");
  if (is_functional || scanner_.accept("->")) {
    check_operands(operation, types);
    return read_types(scanner_);
  }
  if (is_return(operation)) check_operands(operation, types);
  types.erase(types.begin(), types.end() - static_cast<ptrdiff_t>(std::min(result_count, types.size())));
  return types;
}

std::vector<Type> BodyReader::read_custom(Operation& operation, size_t result_count) {
  const std::string_view name = short_name(operation);
  if (name == "reduce") return read_reduce(operation);
  if (name == "while") return read_while(operation);
  if (name == "chlo.scan") return read_scan(operation);
  if (name == "constant" || name == "chlo.constant" || name == "arith.constant") {
    if (scanner_.accept("{")) read_entries(scanner_, "}", operation.attributes);
    set(operation, "value", read_attribute(scanner_));
    return {operation.attributes.items.back().type};
  }
  if (is_return(operation) && scanner_.peek() != '%') return {};
  if (name == "optimization_barrier" && scanner_.accept("()")) return {};
  while (!scanner_.accept(":")) read_clause(operation);
  return read_signature(operation, result_count);
}

// Most operators' own syntax is a series of these.
void BodyReader::read_clause(Operation& operation) {
  const std::string_view name = short_name(operation);
  const Scanner::Level level(scanner_);
  if (scanner_.accept(",")) return;
  if (scanner_.accept("(")) {
    while (!scanner_.accept(")")) read_clause(operation);
  } else if (scanner_.accept("{")) {
    read_entries(scanner_, "}", operation.attributes);
  } else if (name == "slice" && scanner_.accept("[")) {
    read_slice_ranges(operation);
  } else if (name == "get_tuple_element" && scanner_.accept("[")) {
    set(operation, "index", integer_attribute(scanner_.integer()));
    scanner_.expect("]");
  } else if (scanner_.peek() == '%') {
    const size_t start = scanner_.offset();
    operation.operands.push_back(read_operand());
    if (scanner_.peek() == '=') scanner_.seek(start), scanner_.expected("\":\" and the types");
  } else if (scanner_.is_at_word()) {
    const std::string_view word = scanner_.word();
    scanner_.accept("=") ? read_setting(operation, word)
                         : set(operation, "", {.kind = Kind::kWord, .word = std::string(word)});
  } else if (scanner_.peek() == '@' || scanner_.peek() == '"' || scanner_.peek() == '<') {
    set(operation, "", read_bare_attribute(scanner_));
  } else {
    scanner_.expected("an operand, an attribute, or \":\" and the types");
  }
}

void BodyReader::read_setting(Operation& operation, std::string_view key) {
  if (key == "batching_dims" || key == "contracting_dims") {
    key.remove_suffix(1);
    set(operation, fmt::format("lhs_{}ensions", key), read_bare_attribute(scanner_));
    scanner_.expect("x");
    set(operation, fmt::format("rhs_{}ensions", key), read_bare_attribute(scanner_));
  } else if (key == "dim_numbers") {
    set(operation, "dimension_numbers", read_convolution_axes(scanner_));
  } else if (key == "window") {
    for (const Attribute& member : read_bare_attribute(scanner_).items) set(operation, member.key, member);
  } else if (key == "format") {
    scanner_.expect("e");
    set(operation, "exponent_bits", integer_attribute(scanner_.integer()));
    scanner_.expect("m");
    set(operation, "mantissa_bits", integer_attribute(scanner_.integer()));
  } else {
    set(operation, key, read_bare_attribute(scanner_));
  }
}

void BodyReader::read_slice_ranges(Operation& operation) {
  Attribute starts{.kind = Kind::kList};
  Attribute limits = starts;
  Attribute strides = starts;
  scanner_.list("]", [&] {
    starts.items.push_back(integer_attribute(scanner_.integer()));
    scanner_.expect(":");
    limits.items.push_back(integer_attribute(scanner_.integer()));
    strides.items.push_back(integer_attribute(scanner_.accept(":") ? scanner_.integer() : 1));
  });
  set(operation, "start_indices", std::move(starts));
  set(operation, "limit_indices", std::move(limits));
  set(operation, "strides", std::move(strides));
}

// The region that `applies stablehlo.add` stands for.
Region BodyReader::applying(std::string name, const Operation& reduction) {
  if (reduction.operands.size() != 2) scanner_.fail("only a reduction of one input can apply an operator");
  const auto first = static_cast<ValueNumber>(types_.size());
  types_.insert(types_.end(), 3, Type(types_[reduction.operands[1]]));
  Operation applied{
      .name = std::move(name), .position = reduction.position, .operands = {first, first + 1}, .results = {first + 2}};
  return {.arguments = {first, first + 1}, .operations = {std::move(applied)}, .results = {first + 2}};
}

std::vector<Type> BodyReader::read_reduce(Operation& operation) {
  std::vector<ValueNumber> initial;
  for (bool has_more = true; has_more; has_more = scanner_.accept(",")) {
    scanner_.expect("(");
    operation.operands.push_back(read_operand());
    scanner_.expect("init");
    scanner_.expect(":");
    initial.push_back(read_operand());
    scanner_.expect(")");
  }
  operation.operands.insert(operation.operands.end(), initial.begin(), initial.end());
  if (scanner_.accept_word("applies"))
    operation.regions.push_back(applying(canonical_name(std::string(scanner_.word())), operation));
  scanner_.expect("across");
  while (!scanner_.accept(":")) read_clause(operation);
  std::vector<Type> types = read_signature(operation, initial.size());
  if (!operation.regions.empty()) return types;

  // The arguments are declared in pairs, but all the first of the pairs come first.
  scanner_.expect("reducer");
  Declarations arguments(2 * initial.size());
  for (size_t i = 0; i < initial.size(); ++i) {
    const Declarations pair = read_declarations();
    if (pair.size() != 2) scanner_.fail("a reducer declares two arguments for each input");
    arguments[i] = pair[0];
    arguments[initial.size() + i] = pair[1];
  }
  operation.regions.push_back(read_region(arguments));
  return types;
}

std::vector<Type> BodyReader::read_scan(Operation& operation) {
  const auto read_operands = [&] {
    scanner_.expect("(");
    scanner_.list(")", [&] { operation.operands.push_back(read_operand()); });
  };
  read_operands();
  const Attribute inputs = integer_attribute(std::ssize(operation.operands));
  scanner_.expect("inits");
  read_operands();
  const Attribute initial = integer_attribute(std::ssize(operation.operands) - inputs.integer);
  set(operation, "operandSegmentSizes", {.kind = Kind::kList, .items = {inputs, initial}});
  while (scanner_.is_at_word() && !scanner_.accept_word("attributes")) read_clause(operation);
  const size_t start = scanner_.offset();
  scanner_.expect("{");
  scanner_.peek() == '^' ? scanner_.seek(start) : read_entries(scanner_, "}", operation.attributes);
  Declarations arguments;
  operation.regions.push_back(read_region(arguments));
  scanner_.expect(":");
  return read_signature(operation, 0);
}

std::vector<Type> BodyReader::read_while(Operation& operation) {
  Declarations carried;
  scanner_.expect("(");
  scanner_.list(")", [&] {
    carried.push_back({.name = scanner_.name_after('%')});
    scanner_.expect("=");
    operation.operands.push_back(read_operand());
  });
  std::vector<Type> types = scanner_.accept(":") ? read_signature(operation, SIZE_MAX) : std::vector<Type>();
  check_operands(operation, types);
  for (size_t i = 0; i < types.size(); ++i) carried[i].type = types[i];
  if (scanner_.accept_word("attributes")) read_attribute(scanner_);
  for (const std::string_view keyword : {"cond", "do"}) {
    scanner_.expect(keyword);
    operation.regions.push_back(read_region(carried));
  }
  return types;
}

}  // namespace pumice::stablehlo
