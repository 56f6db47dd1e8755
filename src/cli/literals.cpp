// Tensors that are typed on the command line.
#include "cli/literals.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cstdlib>
#include <optional>
#include <string>

#include "base/check.hpp"

namespace pumice::cli {
namespace {

using formats::Tensor;
using Sizes = std::vector<int64_t>;

constexpr std::string_view kSpaces = " \t\r\n";
constexpr std::string_view kWordEnds = " \t\r\n,[]()";
constexpr size_t kMaxAxes = 16;

std::string_view trimmed(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(kSpaces), text.size()));
  return text.substr(0, text.find_last_not_of(kSpaces) + 1);
}

bool opens_list(std::string_view text) { return text.starts_with('[') || text.starts_with('('); }
std::string_view first_word(std::string_view text) { return text.substr(0, text.find_first_of(kWordEnds)); }

template <typename Integer>
std::optional<Scalar> parse_integer(std::string_view word, DType dtype) {
  Integer value = 0;
  const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), value);
  if (error != std::errc() || end != word.data() + word.size()) return std::nullopt;
  return Scalar::of_integer(dtype, static_cast<int64_t>(value));
}

// Integers come first, since a double does not hold all of them.
std::optional<Scalar> parse_number(std::string_view word) {
  if (word == "true" || word == "True") return Scalar::of_integer(DType::kBool, 1);
  if (word == "false" || word == "False") return Scalar::of_integer(DType::kBool, 0);
  if (word.size() > 2 && word.front() == '"' && word.back() == '"') word = word.substr(1, word.size() - 2);  // "NaN"
  if (word.starts_with('+') && !word.starts_with("+-")) word.remove_prefix(1);
  if (const auto integer = parse_integer<int64_t>(word, DType::kI64); integer && word != "-0") return integer;
  if (const auto integer = parse_integer<uint64_t>(word, DType::kU64)) return integer;
  const std::string text(word);
  char* end = nullptr;
  const double real = std::strtod(text.c_str(), &end);
  if (text.empty() || *end != '\0') return std::nullopt;
  return Scalar::of_real(DType::kF64, real);
}

class LiteralParser {
 public:
  LiteralParser(std::string_view text, DType dtype) : rest_(trimmed(text)), tensor_{.dtype = dtype} {}

  Tensor parse() && {
    const bool is_bare = !opens_list(rest_);
    require<InputError>(!is_bare || rest_.find_first_of("\r\n") == std::string_view::npos,
                        "numbers on several lines need brackets, as in [1,2,3] or [[1,2],[3,4]]");
    const bool is_one_word = first_word(rest_) == rest_;
    tensor_.shape = is_bare && !is_one_word ? list(std::nullopt, 1) : item(0);
    require<InputError>(rest_.empty(), "expected nothing after the last bracket, but found {}", found());
    return std::move(tensor_);
  }

 private:
  std::string found() const { return rest_.empty() ? "the end" : fmt::format("{:?}", rest_.substr(0, 20)); }
  void skip(size_t count) { rest_ = trimmed(rest_.substr(count)); }

  void number() {
    const std::string_view word = first_word(rest_);
    const std::optional<Scalar> value = parse_number(word);
    require<InputError>(value.has_value(), "expected a number, but found {}", found());
    // It is more likely the second half of 1,000 or 1,05 than a number of its own.
    require<InputError>(word.size() < 2 || word[0] != '0' || std::isdigit(static_cast<unsigned char>(word[1])) == 0,
                        "{:?} starts with a zero; a comma parts numbers, and cannot stand inside one", word);
    Tensor element{.dtype = value->dtype(), .bytes = std::vector<std::byte>(size_of(value->dtype()))};
    value->store(element.bytes.data());
    element = formats::convert(std::move(element), tensor_.dtype);
    tensor_.bytes.insert(tensor_.bytes.end(), element.bytes.begin(), element.bytes.end());
    skip(word.size());
  }

  /// Reads a number or a list in brackets, and gives its shape.
  Sizes item(size_t depth) {
    if (!opens_list(rest_)) {
      number();
      return {};
    }
    require<InputError>(depth < kMaxAxes, "a tensor has at most {} axes", kMaxAxes);
    const char close = rest_[0] == '[' ? ']' : ')';
    skip(1);
    Sizes shape = list(close, depth + 1);
    skip(1);
    return shape;
  }

  /// Reads items up to the bracket `close`, or else the end.
  Sizes list(std::optional<char> close, size_t depth) {
    Sizes inner;
    int64_t count = 0;
    for (; close ? !rest_.starts_with(*close) : !rest_.empty(); ++count) {
      require<InputError>(!rest_.empty(), "a closing bracket is missing");
      const Sizes shape = item(depth);
      require<InputError>(count == 0 || shape == inner, "a list has items of the shapes [{}] and [{}]",
                          fmt::join(inner, ","), fmt::join(shape, ","));
      inner = shape;
      if (rest_.starts_with(',')) skip(1);
    }
    inner.insert(inner.begin(), count);
    return inner;
  }

  std::string_view rest_;
  Tensor tensor_;
};

}  // namespace

bool is_literal(std::string_view text) {
  text = trimmed(text);
  // What follows a dot is a file's extension if it is a word, as in "1 (copy).png".
  const std::string_view last = text.substr(std::min(text.rfind('.'), text.size()));
  const auto is_letter = [](unsigned char character) { return std::isalpha(character) != 0; };
  if (last.size() > 2 && is_letter(last[1]) && is_letter(last[2])) return false;
  return opens_list(text) || parse_number(first_word(text));
}

Tensor parse_literal(std::string_view text, DType dtype) { return LiteralParser(text, dtype).parse(); }

}  // namespace pumice::cli
