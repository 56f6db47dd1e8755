// The words, numbers and marks of MLIR text.
#include "formats/stablehlo/scanner.hpp"

#include <algorithm>
#include <array>
#include <charconv>

#include "base/check.hpp"

namespace pumice::stablehlo {
namespace {

bool is_digit(char c) { return c >= '0' && c <= '9'; }
bool is_letter(char c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '_'; }
bool is_in_word(char c) { return is_letter(c) || is_digit(c) || c == '$' || c == '.'; }
bool is_in_name(char c) { return is_in_word(c) || c == '-'; }

constexpr int kNoDigit = 16;
constexpr auto kHexadecimalDigits = [] {
  std::array<uint8_t, 256> values{};
  values.fill(kNoDigit);
  for (uint8_t value = 0; value < 16; ++value)
    values["0123456789abcdef"[value]] = values["0123456789ABCDEF"[value]] = value;
  return values;
}();
int digit_of(char c) { return kHexadecimalDigits[static_cast<unsigned char>(c)]; }

}  // namespace

std::string format_as(const Position& position) {
  return fmt::format("line {}, column {}", position.line, position.column);
}

Scanner::Level::Level(Scanner& scanner) : depth_(scanner.depth_) {
  if (depth_ == kMaxNesting) scanner.fail(fmt::format("the text nests more than {} levels deep", kMaxNesting));
  ++depth_;
}

char Scanner::peek() {
  for (;;) {
    const char next = at(offset_);
    if (next == '/' && at(offset_ + 1) == '/') {
      offset_ = std::min(text_.find('\n', offset_), text_.size());
    } else if (next == ' ' || next == '\n' || next == '\r' || next == '\t') {
      ++offset_;
    } else {
      return next;
    }
  }
}

bool Scanner::is_at_word() { return is_letter(peek()); }

bool Scanner::accept(std::string_view mark) {
  if (peek() != mark[0] || !text_.substr(offset_).starts_with(mark)) return false;
  offset_ += mark.size();
  return true;
}

void Scanner::expect(std::string_view mark) {
  if (!accept(mark)) expected(fmt::format("{:?}", mark));
}

bool Scanner::accept_word(std::string_view word) { return !is_in_word(at(offset() + word.size())) && accept(word); }

std::string_view Scanner::take_while(bool (*belongs)(char)) {
  const size_t start = offset_;
  while (belongs(at(offset_))) ++offset_;
  return text_.substr(start, offset_ - start);
}

std::string_view Scanner::word() {
  if (!is_at_word()) expected("a word");
  return take_while(is_in_word);
}

std::string Scanner::name_after(char sigil) {
  expect({&sigil, 1});
  if (at(offset_) == '"') return string();
  if (!is_in_name(at(offset_))) expected("a name");
  return std::string(take_while(is_in_name));
}

std::string_view Scanner::raw_string() {
  if (peek() != '"') expected("a string");
  const size_t start = offset_ + 1;
  for (size_t end = text_.find('"', start); end != std::string_view::npos; end = text_.find('"', end + 1)) {
    if ((end - 1 - text_.find_last_not_of('\\', end - 1)) % 2 != 0) continue;
    const std::string_view inside = text_.substr(start, end - start);
    if (inside.find('\n') != std::string_view::npos) break;
    offset_ = end + 1;
    return inside;
  }
  fail("this string does not end on its line");
}

std::string Scanner::string() {
  const std::string_view raw = raw_string();
  std::string text;
  for (size_t i = 0; i < raw.size(); ++i) {
    if (raw[i] != '\\') {
      text += raw[i];
    } else if (const char next = raw[++i]; i + 1 < raw.size() && (digit_of(next) | digit_of(raw[i + 1])) < kNoDigit) {
      text += static_cast<char>(digit_of(next) << 4 | digit_of(raw[++i]));
    } else {
      text += next == 'n' ? '\n' : next == 't' ? '\t' : next;
    }
  }
  return text;
}

std::vector<std::byte> Scanner::hexadecimal_string() {
  const size_t start = offset();
  const std::string_view raw = raw_string();
  int seen = raw.starts_with("0x") && raw.size() % 2 == 0 ? 0 : kNoDigit;
  std::vector<std::byte> bytes(seen == 0 ? raw.size() / 2 - 1 : 0);
  const char* digits = raw.data();
  for (std::byte& byte : bytes) {
    digits += 2;
    const int high = digit_of(digits[0]);
    const int low = digit_of(digits[1]);
    seen |= high | low;
    byte = static_cast<std::byte>(high << 4 | low);
  }
  if (seen < kNoDigit) return bytes;
  seek(start);
  fail("this string must be 0x and pairs of hexadecimal digits");
}

std::string_view Scanner::number() {
  const size_t start = offset();
  if (!is_digit(at(at(start) == '-' ? start + 1 : start))) expected("a number");
  accept("-");
  const bool is_hexadecimal = take_while(is_in_word).starts_with("0x");
  const bool has_exponent = !is_hexadecimal && (at(offset_ - 1) == 'e' || at(offset_ - 1) == 'E');
  if (has_exponent && (at(offset_) == '+' || at(offset_) == '-')) {
    ++offset_;
    take_while(is_digit);
  }
  return text_.substr(start, offset_ - start);
}

int64_t Scanner::integer() {
  int64_t value = 0;
  const auto [end, error] = std::from_chars(text_.data() + offset(), text_.data() + text_.size(), value);
  if (error != std::errc()) expected("an integer of at most 64 bits");
  offset_ = end - text_.data();
  return value;
}

void Scanner::list(std::string_view close, const std::function<void()>& item) {
  if (accept(close)) return;
  for (item(); accept(",");) item();
  if (!accept(close)) expected(fmt::format("\",\" or {:?}", close));
}

void Scanner::skip_brackets() {
  constexpr std::string_view kOpening = "([{<";
  constexpr std::string_view kClosing = ")]}>";
  if (kOpening.find(peek()) == std::string_view::npos) expected("an opening bracket");
  for (std::string awaited; true;) {
    const char next = peek();
    if (next == '"') {
      raw_string();
    } else if (const size_t kind = kOpening.find(next); kind != std::string_view::npos) {
      awaited += kClosing[kind];
      ++offset_;
    } else if (next == awaited.back()) {
      ++offset_;
      awaited.pop_back();
      if (awaited.empty()) return;
    } else if (next == '\0' || next == ')' || next == ']' || next == '}') {
      expected(fmt::format("\"{}\"", awaited.back()));
    } else if (!accept("->")) {
      ++offset_;
    }
  }
}

Position Scanner::position() {
  if (offset() < counted_) std::tie(counted_, counted_position_) = std::pair(0, Position());
  std::string_view rest = text_.substr(counted_, offset_ - counted_);
  for (size_t end = rest.find('\n'); end != std::string_view::npos; end = rest.find('\n')) {
    counted_position_ = {counted_position_.line + 1, 1};
    rest.remove_prefix(end + 1);
  }
  counted_position_.column += std::ssize(rest);
  counted_ = offset_;
  return counted_position_;
}

void Scanner::fail(std::string_view message) { pumice::fail<ModelError>("{}: {}", position(), message); }

void Scanner::refuse(std::string_view unsupported) {
  pumice::fail<UnsupportedError>("{}: {} is not supported", position(), unsupported);
}

void Scanner::expected(std::string_view what) {
  constexpr size_t kShown = 24;
  if (is_at_end()) fail(fmt::format("expected {}, but the text ends", what));
  const std::string_view next = text_.substr(offset_, kShown);
  fail(fmt::format("expected {}, but found {:?}", what, next.substr(0, next.find_first_of(" \r\n"))));
}

}  // namespace pumice::stablehlo
