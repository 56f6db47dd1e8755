// Reading MLIR's types and attributes.
#include "formats/stablehlo/attributes.hpp"

#include <fmt/ranges.h>

#include <fast_float/fast_float.h>
#include <algorithm>
#include <charconv>
#include <utility>

#include "base/check.hpp"
#include "formats/stablehlo/element_types.hpp"
#include "graph/primitives.hpp"

namespace pumice::stablehlo {
namespace {

using Kind = Attribute::Kind;

DType read_element_type(Scanner& scanner) {
  if (scanner.peek() == '!') scanner.refuse("a quantised or opaque element type");
  if (!scanner.is_at_word()) scanner.expected("an element type");
  const size_t start = scanner.offset();
  std::string_view name = scanner.word();
  if (name.starts_with("si")) name.remove_prefix(1);
  for (const auto& [known, dtype] : kElementTypes) {
    if (known == (name == "index" ? "i64" : name)) return dtype;
  }
  scanner.seek(start);
  const std::string_view family = name.substr(0, name.find_first_of("12468"));
  if (name == "tf32" || (family != name && (family == "f" || family == "i" || family == "ui")))
    scanner.refuse(fmt::format("the element type {}", name));
  scanner.expected("an element type");
}

Type read_tensor_type(Scanner& scanner) {
  Type type;
  if (scanner.peek() == '*') scanner.refuse("a tensor of unknown rank");
  for (int64_t count = 1; scanner.peek() == '?' || (scanner.peek() >= '0' && scanner.peek() <= '9');) {
    const int64_t size = type.shape.emplace_back(scanner.accept("?") ? Type::kUnknownSize : scanner.integer());
    if (type.shape.size() > kMaxRank) scanner.refuse(fmt::format("a tensor of more than {} axes", kMaxRank));
    if (size > kMaxElements / count) scanner.refuse(fmt::format("a tensor of more than {} elements", kMaxElements));
    count *= std::max<int64_t>(size, 1);
    scanner.expect("x");
  }
  if (scanner.accept("complex<")) type.kind = Type::Kind::kComplexTensor;
  type.dtype = read_element_type(scanner);
  if (type.is_complex() && type.dtype != DType::kF32 && type.dtype != DType::kF64)
    scanner.fail("the parts of a complex number must be f32 or f64");
  if (type.is_complex()) scanner.expect(">");
  if (scanner.accept(",")) read_attribute(scanner);  // bounds on the unknown sizes
  scanner.expect(">");
  return type;
}

template <typename Number, typename... Base>
bool parse_whole(std::string_view text, Number& number, Base... base) {
  const auto [end, error] = fast_float::from_chars(text.data(), text.data() + text.size(), number, base...);
  return error == std::errc() && end == text.data() + text.size();
}

// As in MLIR, a signless integer may be spelled as signed or as unsigned, and a float by its bits.
Scalar read_element(Scanner& scanner, DType dtype) {
  if (dtype == DType::kBool && scanner.accept_word("true")) return Scalar::of_integer(dtype, 1);
  if (dtype == DType::kBool && scanner.accept_word("false")) return Scalar::of_integer(dtype, 0);
  const size_t start = scanner.offset();
  const std::string_view text = scanner.number();
  const bool is_negative = text.starts_with('-');
  const bool is_hexadecimal = text.starts_with("0x");
  const uint64_t most = dtype == DType::kBool ? 1 : UINT64_MAX >> (64 - 8 * size_of(dtype));
  if (double real = 0; (is_float(dtype) || is_small(dtype)) && !is_hexadecimal) {
    if (parse_whole(text, real)) return Scalar::of_real(dtype, real);
  } else if (uint64_t bits = 0; parse_whole(text.substr(is_hexadecimal ? 2
                                                        : is_negative  ? 1
                                                                       : 0),
                                            bits, is_hexadecimal ? 16 : 10) &&
                                bits <= (!is_negative               ? most
                                         : is_signed_integer(dtype) ? most / 2 + 1
                                                                    : 0)) {
    if (is_negative) bits = -bits;
    return Scalar::load(dtype, std::as_bytes(std::span(&bits, 1)).data());
  }
  scanner.seek(start);
  scanner.expected(fmt::format("a number that {} holds", dtype));
}

void read_nested_elements(Scanner& scanner, const Type& type, size_t axis, std::vector<std::byte>& bytes) {
  const auto append = [&] {
    const Scalar element = read_element(scanner, type.dtype);
    bytes.resize(bytes.size() + size_of(type.dtype));
    element.store(&bytes[bytes.size() - size_of(type.dtype)]);
  };
  if (axis == type.shape.size() && !type.is_complex()) return append();
  const bool is_pair = axis == type.shape.size();
  const int64_t size = is_pair ? 2 : type.shape[axis];
  scanner.expect(is_pair ? "(" : "[");
  for (int64_t i = 0; i < size; ++i) {
    if (i > 0 && !scanner.accept(",")) scanner.expected(fmt::format("{} items for axis {} of {}", size, axis, type));
    is_pair ? append() : read_nested_elements(scanner, type, axis + 1, bytes);
  }
  scanner.expect(is_pair ? ")" : "]");
}

std::vector<std::byte> read_packed_elements(Scanner& scanner, const Type& type, size_t count) {
  const size_t start = scanner.offset();
  std::vector<std::byte> bytes = scanner.hexadecimal_string();
  if (type.dtype == DType::kBool && bytes.size() != count && bytes.size() == (count + 7) / 8) {  // as older MLIR has it
    const std::vector<std::byte> bits = std::exchange(bytes, std::vector<std::byte>(count));
    for (size_t i = 0; i < count; ++i) bytes[i] = bits[i / 8] >> i % 8 & std::byte{1};
  }
  if (type.dtype == DType::kBool)
    std::ranges::replace_if(bytes, [](std::byte b) { return b != std::byte{}; }, std::byte{1});
  const size_t element = size_of(type.dtype) * type.count_parts();
  if (bytes.size() == element || bytes.size() == count * element) return bytes;
  scanner.seek(start);
  scanner.fail(fmt::format("{} bytes are not the elements of {}", bytes.size(), type));
}

Type read_type_of_elements(Scanner& scanner) {
  scanner.expect(":");
  Type type = read_type(scanner);
  if (type.kind == Type::Kind::kTuple || std::ranges::count(type.shape, Type::kUnknownSize) > 0)
    scanner.fail("elements need a tensor type with fixed sizes");
  return type;
}

// The type comes after the elements, and is read first.
Attribute read_dense(Scanner& scanner) {
  const size_t start = scanner.offset();
  scanner.skip_brackets();
  Attribute dense{.kind = Kind::kElements, .type = read_type_of_elements(scanner)};
  const size_t end = scanner.offset();
  scanner.seek(start);
  scanner.expect("<");
  const auto count = static_cast<size_t>(element_count(to_shape(dense.type.shape)).constant());
  std::vector<std::byte> bytes;
  if (scanner.peek() == '"') {
    bytes = read_packed_elements(scanner, dense.type, count);
  } else if (count > 0 || scanner.peek() != '>') {
    read_nested_elements(scanner, dense.type, scanner.peek() == '[' ? 0 : dense.type.shape.size(), bytes);
  }
  scanner.expect(">");
  scanner.seek(end);
  const auto size = static_cast<int64_t>(bytes.size() / size_of(dense.type.dtype));
  dense.elements = Literal(dense.type.dtype, {size}, std::move(bytes));
  return dense;
}

Attribute read_number(Scanner& scanner) {
  const size_t start = scanner.offset();
  const std::string_view text = scanner.number();
  Attribute number{.kind = Kind::kInteger};
  if (parse_whole(text, number.integer)) return number;
  if (uint64_t bits = 0; text.starts_with("0x") && parse_whole(text.substr(2), bits, 16))
    return {.kind = Kind::kInteger, .integer = static_cast<int64_t>(bits)};
  number.kind = Kind::kReal;
  if (parse_whole(text, number.real)) return number;
  scanner.seek(start);
  scanner.expected("a number");
}

Attribute word_attribute(std::string_view word) { return {.kind = Kind::kWord, .word = std::string(word)}; }

Attribute read_list(Scanner& scanner, std::string_view close) {
  Attribute list{.kind = Kind::kList};
  scanner.list(close, [&] { list.items.push_back(read_attribute(scanner)); });
  return list;
}

// What starts with #: dimension numbers, a case of an enumeration, or something of no concern.
Attribute read_dialect_attribute(Scanner& scanner) {
  std::string name = scanner.name_after('#');
  if (scanner.peek() != '<') return {};
  if (name.starts_with("mhlo")) name.replace(0, 4, "stablehlo");
  const size_t start = scanner.offset();
  scanner.expect("<");
  if (name == "stablehlo.dot" || name == "stablehlo.gather" || name == "stablehlo.scatter" ||
      name == "chlo.ragged_dot") {
    Attribute members{.kind = Kind::kDictionary};
    read_entries(scanner, ">", members);
    return members;
  }
  if (name == "stablehlo.conv") {
    Attribute axes = read_convolution_axes(scanner);
    scanner.expect(">");
    return axes;
  }
  if ((name == "stablehlo" || name == "chlo" || name == "stablehlo.rng_distribution" ||
       name == "stablehlo.rng_algorithm") &&
      scanner.is_at_word()) {
    std::string_view last = scanner.word();
    if (scanner.is_at_word()) last = scanner.word();
    if (scanner.accept(">")) return word_attribute(last);
  }
  scanner.seek(start);
  scanner.skip_brackets();
  return {};
}

Attribute read_named_attribute(Scanner& scanner) {
  const std::string_view word = scanner.word();
  if (word == "true" || word == "false") return {.kind = Kind::kInteger, .integer = word == "true" ? 1 : 0};
  if (word == "dense") return read_dense(scanner);
  if (word == "array" && scanner.accept("<")) {
    scanner.word();
    scanner.accept(":");
    return read_list(scanner, ">");
  }
  if (word == "dense_resource" && scanner.accept("<")) {
    std::string name = scanner.peek() == '"' ? scanner.string() : std::string(scanner.word());
    scanner.expect(">");
    return {.kind = Kind::kResource, .word = std::move(name), .type = read_type_of_elements(scanner)};
  }
  if (scanner.peek() != '<' && (word != "loc" || scanner.peek() != '(')) return word_attribute(word);
  scanner.skip_brackets();
  return {};
}

// `letters` name the two axes that are not spatial.
Attribute read_layout(Scanner& scanner, std::string key, std::string_view letters, bool spatial_first) {
  const size_t start = scanner.offset();
  scanner.expect("[");
  const Attribute labels = read_list(scanner, "]");
  const int64_t rank = std::ssize(labels.items);
  Attribute axes{.kind = Kind::kList, .key = std::move(key), .items = std::vector<Attribute>(rank)};
  for (int64_t axis = 0; axis < rank; ++axis) {
    const Attribute& label = labels.items[axis];
    int64_t place = -1;
    if (label.kind == Kind::kInteger && label.integer >= 0 && label.integer < rank - 2)
      place = label.integer + (spatial_first ? 0 : 1);
    if (label.word == letters.substr(0, 1)) place = spatial_first ? rank - 2 : 0;
    if (label.word == letters.substr(1)) place = rank - 1;
    if (rank < 2 || place < 0 || axes.items[place].kind != Kind::kUnit) {
      scanner.seek(start);
      scanner.fail(fmt::format("these axes must be {}, {} and the numbers from 0, once each", letters[0], letters[1]));
    }
    axes.items[place] = {.kind = Kind::kInteger, .integer = axis};
  }
  return axes;
}

}  // namespace

size_t Type::count_parts() const {
  size_t count = kind == Kind::kTuple ? 0 : is_complex() ? 2 : 1;
  for (const Type& item : items) count += item.count_parts();
  return count;
}

bool are_compatible(const Type& a, const Type& b) {
  const auto may_match = [](int64_t x, int64_t y) { return x == y || std::min(x, y) == Type::kUnknownSize; };
  return a.kind == b.kind && a.dtype == b.dtype && std::ranges::equal(a.shape, b.shape, may_match) &&
         std::ranges::equal(a.items, b.items, are_compatible);
}

std::string format_as(const Type& type) {
  std::vector<std::string> parts;
  for (const Type& item : type.items) parts.push_back(format_as(item));
  for (const int64_t size : type.shape) parts.push_back(size == Type::kUnknownSize ? "?" : std::to_string(size));
  if (type.kind == Type::Kind::kTuple) return fmt::format("({})", fmt::join(parts, ", "));
  return fmt::format("{}{}[{}]", type.is_complex() ? "complex " : "", type.dtype, fmt::join(parts, ","));
}

const Attribute* Attribute::find(std::string_view name) const {
  const auto entry = std::ranges::find(items, name, &Attribute::key);
  return entry == items.end() ? nullptr : &*entry;
}

Type read_type(Scanner& scanner) {
  const Scanner::Level level(scanner);
  if (scanner.accept("tensor<")) return read_tensor_type(scanner);
  Type tuple{.kind = Type::Kind::kTuple};
  if (scanner.accept("tuple<")) {
    scanner.list(">", [&] { tuple.items.push_back(read_type(scanner)); });
  } else if (!scanner.accept("!stablehlo.token") && !scanner.accept("!mhlo.token")) {
    scanner.expected("a tensor type");
  }
  return tuple;
}

std::vector<Type> read_types(Scanner& scanner) {
  if (!scanner.accept("(")) return {read_type(scanner)};
  std::vector<Type> types;
  scanner.list(")", [&] { types.push_back(read_type(scanner)); });
  return types;
}

Attribute read_bare_attribute(Scanner& scanner) {
  const Scanner::Level level(scanner);
  if (scanner.accept("[")) return read_list(scanner, "]");
  if (scanner.is_at_word()) return read_named_attribute(scanner);
  Attribute other;
  switch (scanner.peek()) {
    case '"':
      return word_attribute(scanner.string());
    case '@':
      return word_attribute(scanner.name_after('@'));
    case '#':
      return read_dialect_attribute(scanner);
    case '{':
      scanner.expect("{");
      other.kind = Kind::kDictionary;
      read_entries(scanner, "}", other);
      return other;
    case '(':  // a function's type
      read_types(scanner);
      scanner.expect("->");
      read_types(scanner);
      return other;
    case '<':
      scanner.skip_brackets();
      return other;
    default:
      return read_number(scanner);
  }
}

Attribute read_attribute(Scanner& scanner) {
  Attribute attribute = read_bare_attribute(scanner);
  if ((attribute.kind == Kind::kInteger || attribute.kind == Kind::kReal) && scanner.accept(":")) scanner.word();
  return attribute;
}

void read_entries(Scanner& scanner, std::string_view close, Attribute& dictionary) {
  scanner.list(close, [&] {
    std::string key = scanner.peek() == '"' ? scanner.string() : std::string(scanner.word());
    dictionary.items.push_back(scanner.accept("=") ? read_attribute(scanner) : Attribute());
    dictionary.items.back().key = std::move(key);
  });
}

Attribute read_convolution_axes(Scanner& scanner) {
  Attribute axes{.kind = Kind::kDictionary};
  axes.items.push_back(read_layout(scanner, "input_axes", "bf", false));
  scanner.expect("x");
  axes.items.push_back(read_layout(scanner, "kernel_axes", "io", true));
  scanner.expect("->");
  axes.items.push_back(read_layout(scanner, "output_axes", "bf", false));
  return axes;
}

}  // namespace pumice::stablehlo
