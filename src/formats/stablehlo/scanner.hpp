// The words, numbers and marks of MLIR text.
#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "formats/stablehlo/syntax.hpp"

namespace pumice::stablehlo {

/// Every reading function first skips spaces and comments, and throws ModelError if what it wants is not there.
class Scanner {
 public:
  explicit Scanner(std::string_view text) : text_(text) {}

  /// The next character, or 0 at the end.
  char peek();
  bool is_at_end() { return peek() == 0 && offset_ == text_.size(); }
  bool is_at_word();
  bool accept(std::string_view mark);
  void expect(std::string_view mark);
  /// As `accept`, but not the start of a longer word.
  bool accept_word(std::string_view word);

  /// Letters, digits and `_$.`, not starting with a digit.
  std::string_view word();
  /// What follows `%`, `^`, `#` or `@`, which is consumed too.
  std::string name_after(char sigil);
  std::string string();
  /// The bytes of a string such as "0x00FF".
  std::vector<std::byte> hexadecimal_string();
  /// The characters of an integer or a real.
  std::string_view number();
  /// In decimal, so that the 0 of "0x3xf32" ends before the x.
  int64_t integer();

  /// Reads items with commas between them, up to and including `close`.
  void list(std::string_view close, const std::function<void()>& item);
  /// Skips from an opening bracket past its partner.
  void skip_brackets();

  size_t offset() { return peek(), offset_; }
  void seek(size_t offset) { offset_ = offset; }
  Position position();

  [[noreturn]] void fail(std::string_view message);
  /// "expected ..., but found ..."
  [[noreturn]] void expected(std::string_view what);
  [[noreturn]] void refuse(std::string_view unsupported);

  /// Counts one level of nesting for as long as it lives.
  class Level {
   public:
    explicit Level(Scanner& scanner);
    ~Level() { --depth_; }
    Level(const Level&) = delete;
    Level& operator=(const Level&) = delete;

   private:
    int& depth_;
  };

 private:
  char at(size_t offset) const { return offset < text_.size() ? text_[offset] : '\0'; }
  std::string_view take_while(bool (*belongs)(char));
  /// Between the quotes, with its escapes.
  std::string_view raw_string();

  std::string_view text_;
  size_t offset_ = 0;
  int depth_ = 0;
  size_t counted_ = 0;  // how far `counted_position_` is
  Position counted_position_;
};

}  // namespace pumice::stablehlo
