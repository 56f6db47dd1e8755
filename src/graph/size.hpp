// Sizes: constants, or expressions over the dimensions of a function's inputs.
#pragma once

#include <compare>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace pumice {

/// A closed range of integers.
struct Interval {
  int64_t low = 0;
  int64_t high = 0;
  bool operator==(const Interval&) const = default;
};

/// Kernels index with 32 bits, which limits both a dimension and a tensor's element count.
inline constexpr int64_t kMaxElements = INT32_MAX;

/// An integer polynomial over symbols, floor divisions, minima and maxima, kept in a normal form so that `==` sees
/// through the usual rearrangements. `==` is false where equality cannot be proved.
///
/// A symbol lies in [1, kMaxElements]. That it is never 0 is what folds `x[-1:]` to a length of 1; an empty input
/// dimension is compiled as the constant 0. A size that data decides cannot be treated so, and has a symbol that starts
/// from 0. Arithmetic that overflows throws ModelError, and UnsupportedError if the expression grows too long.
class Size {
 public:
  struct Atom;
  struct Term;

  Size(int64_t constant = 0) : constant_(constant) {}  // NOLINT(google-explicit-constructor)
  static Size symbol(int index) { return symbol_in(index, {1, kMaxElements}); }
  static Size symbol_from_zero(int index) { return symbol_in(index, {0, kMaxElements}); }
  /// A symbol must have the same range wherever it appears.
  static Size symbol_in(int index, Interval range);

  bool is_constant() const { return terms_ == nullptr; }
  /// The value of a constant size.
  int64_t constant() const;
  /// The index of a size that is a bare symbol.
  int symbol_index() const;
  /// The size is `addend()` plus the sum of `terms()`.
  int64_t addend() const { return constant_; }
  std::span<const Term> terms() const;

  int64_t evaluate(std::span<const int64_t> symbols) const {
    return is_constant() ? constant_ : evaluate_terms(symbols);
  }
  /// A range that holds the size while each symbol is in its interval. With no intervals, for all symbol values.
  Interval bounds(std::span<const Interval> symbols = {}) const;

  bool is_multiple_of(int64_t divisor) const;

  /// How many symbols and operations it takes to write the size out.
  int64_t length() const;

  friend Size operator+(const Size& a, const Size& b);
  friend Size sum_of(std::span<const Size> sizes);
  friend Size operator*(const Size& a, const Size& b);
  friend Size floor_div(const Size& a, const Size& b);
  friend Size min(const Size& a, const Size& b);
  friend Size max(const Size& a, const Size& b);
  friend std::optional<Size> exact_div(const Size& a, const Size& b);

  /// An arbitrary total order on expressions. To compare values, use `is_at_most`.
  friend std::strong_ordering structural_order(const Size& a, const Size& b);
  friend bool operator==(const Size& a, const Size& b) {
    return a.constant_ == b.constant_ && (a.terms_ == b.terms_ || structural_order(a, b) == 0);
  }

 private:
  Size(int64_t constant, std::vector<Term> terms);
  explicit Size(Atom atom);
  int64_t evaluate_terms(std::span<const int64_t> symbols) const;

  int64_t constant_;
  std::shared_ptr<const std::vector<Term>> terms_;
};

struct Size::Atom {
  enum class Kind : uint8_t { kSymbol, kFloorDiv, kMin, kMax };
  Kind kind = Kind::kSymbol;
  int symbol = 0;
  Size left;
  Size right;
  /// Kept here so that no question about a size has to walk the expressions inside its atoms.
  Interval range = {};
  int64_t length = 1;
};

struct Size::Term {
  int64_t coefficient = 0;
  std::vector<Atom> factors;
};

inline Size operator-(const Size& a) { return a * -1; }
inline Size operator-(const Size& a, const Size& b) { return a + -b; }

/// Takes far less time than adding many sizes one by one.
Size sum_of(std::span<const Size> sizes);

/// Rounds towards minus infinity. Division by zero gives 0.
Size floor_div(const Size& a, const Size& b);
inline Size ceil_div(const Size& a, const Size& b) { return floor_div(a + b - 1, b); }
/// The quotient, where `b` divides `a` as a polynomial.
std::optional<Size> exact_div(const Size& a, const Size& b);
Size min(const Size& a, const Size& b);
Size max(const Size& a, const Size& b);

/// Whether `a <= b` can be proved for all symbol values.
bool is_at_most(const Size& a, const Size& b);

/// Calls `visit` with the index of each symbol in the size, as often as it occurs.
void for_each_symbol(const Size& size, const std::function<void(int)>& visit);

/// A symbol's letter tells its range: s0 starts from 1, n0 from 0, and v0 is any integer. c0 is the first Choice.
std::string format_as(const Size& size);

using Shape = std::vector<Size>;

Size element_count(std::span<const Size> shape);
bool is_static(std::span<const Size> shape);
Shape to_shape(std::span<const int64_t> sizes);
/// The values of a static shape.
std::vector<int64_t> to_constants(std::span<const Size> shape);
std::vector<int64_t> evaluate(std::span<const Size> shape, std::span<const int64_t> symbols);

/// "[1,8,s0]"
std::string to_string(std::span<const Size> shape);
std::string to_string(std::span<const int64_t> shape);

}  // namespace pumice
