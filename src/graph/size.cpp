// Sizes: constants, or expressions over the dimensions of a function's inputs.
#include "graph/size.hpp"

#include <fmt/ranges.h>

#include <algorithm>

#include "base/check.hpp"

namespace pumice {
namespace {

using Atom = Size::Atom;
using Term = Size::Term;

// These bound the time and the stack that a hostile chain of operations can take. A sum grows only as fast as the model
// does, so it may be long. A product of two sums multiplies their lengths, and nesting may double one at each step.
constexpr int64_t kMaxLength = 65536;
constexpr int64_t kMaxNestedLength = 8192;
constexpr size_t kMaxProductTerms = 8192;
constexpr size_t kMaxFactorsInTerm = 256;

int64_t checked_add(int64_t a, int64_t b) {
  int64_t sum = 0;
  require<ModelError>(!__builtin_add_overflow(a, b, &sum), "the size {} + {} does not fit in 64 bits", a, b);
  return sum;
}

int64_t checked_multiply(int64_t a, int64_t b) {
  int64_t product = 0;
  require<ModelError>(!__builtin_mul_overflow(a, b, &product), "the size {} * {} does not fit in 64 bits", a, b);
  return product;
}

int64_t saturating_add(int64_t a, int64_t b) {
  int64_t sum = 0;
  if (!__builtin_add_overflow(a, b, &sum)) return sum;
  return a < 0 ? INT64_MIN : INT64_MAX;
}

int64_t saturating_multiply(int64_t a, int64_t b) {
  int64_t product = 0;
  if (!__builtin_mul_overflow(a, b, &product)) return product;
  return (a < 0) != (b < 0) ? INT64_MIN : INT64_MAX;
}

int64_t floor_quotient(int64_t a, int64_t b) {
  if (b == 0) return 0;
  if (b == -1) return saturating_multiply(a, -1);
  return a / b - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0);
}

std::strong_ordering atom_order(const Atom& a, const Atom& b) {
  if (a.kind != b.kind) return a.kind <=> b.kind;
  if (a.kind == Atom::Kind::kSymbol) return a.symbol <=> b.symbol;
  if (const auto order = structural_order(a.left, b.left); order != 0) return order;
  return structural_order(a.right, b.right);
}

bool atom_less(const Atom& a, const Atom& b) { return atom_order(a, b) < 0; }

// By degree first, which makes it a monomial order: long division by the last term ends.
std::strong_ordering factor_order(const Term& a, const Term& b) {
  if (const auto order = a.factors.size() <=> b.factors.size(); order != 0) return order;
  return std::lexicographical_compare_three_way(a.factors.begin(), a.factors.end(), b.factors.begin(), b.factors.end(),
                                                atom_order);
}

bool term_less(const Term& a, const Term& b) { return factor_order(a, b) < 0; }

// The terms, with the addend as one that has no factors.
std::vector<Term> all_terms(const Size& size) {
  std::vector<Term> terms;
  if (size.addend() != 0) terms.push_back({size.addend(), {}});
  terms.insert(terms.end(), size.terms().begin(), size.terms().end());
  return terms;
}

std::optional<Term> term_quotient(const Term& a, const Term& b) {
  Term quotient{floor_quotient(a.coefficient, b.coefficient), {}};
  if (saturating_multiply(quotient.coefficient, b.coefficient) != a.coefficient ||
      !std::ranges::includes(a.factors, b.factors, atom_less)) {
    return std::nullopt;
  }
  std::ranges::set_difference(a.factors, b.factors, std::back_inserter(quotient.factors), atom_less);
  return quotient;
}

// The atom that is the size's only term, apart from its addend.
const Atom* sole_atom(const Size& size, Atom::Kind kind) {
  if (size.terms().size() != 1) return nullptr;
  const Term& term = size.terms()[0];
  return term.coefficient == 1 && term.factors.size() == 1 && term.factors[0].kind == kind ? term.factors.data()
                                                                                           : nullptr;
}

template <typename Function>
Interval over_corners(Interval a, Interval b, Function function) {
  const auto [low, high] =
      std::minmax({function(a.low, b.low), function(a.low, b.high), function(a.high, b.low), function(a.high, b.high)});
  return {low, high};
}

Interval atom_bounds(const Atom& atom, std::span<const Interval> symbols) {
  if (atom.kind == Atom::Kind::kSymbol) return symbols.empty() ? atom.range : symbols[atom.symbol];
  const Interval a = atom.left.bounds(symbols);
  const Interval b = atom.right.bounds(symbols);
  if (atom.kind == Atom::Kind::kMin) return {std::min(a.low, b.low), std::min(a.high, b.high)};
  if (atom.kind == Atom::Kind::kMax) return {std::max(a.low, b.low), std::max(a.high, b.high)};
  if (b.low > 0 || b.high < 0) return over_corners(a, b, floor_quotient);
  if (a.low >= 0 && b.low >= 0) return {0, a.high};
  const int64_t magnitude = std::max(a.high, saturating_multiply(a.low, -1));
  return {-magnitude, magnitude};
}

int64_t atom_value(const Atom& atom, std::span<const int64_t> symbols) {
  if (atom.kind == Atom::Kind::kSymbol) return symbols[atom.symbol];
  const int64_t a = atom.left.evaluate(symbols);
  const int64_t b = atom.right.evaluate(symbols);
  if (atom.kind == Atom::Kind::kFloorDiv) return floor_quotient(a, b);
  return atom.kind == Atom::Kind::kMin ? std::min(a, b) : std::max(a, b);
}

std::string atom_text(const Atom& atom) {
  if (atom.kind == Atom::Kind::kSymbol) {
    if (atom.symbol < 0) return fmt::format("c{}", -1 - atom.symbol);
    return fmt::format("{}{}", atom.range.low < 0 ? 'v' : (atom.range.low == 0 ? 'n' : 's'), atom.symbol);
  }
  if (atom.kind == Atom::Kind::kFloorDiv) return fmt::format("floordiv({},{})", atom.left, atom.right);
  return fmt::format("{}({},{})", atom.kind == Atom::Kind::kMin ? "min" : "max", atom.left, atom.right);
}

Atom commutative_atom(Atom::Kind kind, const Size& a, const Size& b) {
  return structural_order(a, b) < 0 ? Atom{kind, 0, a, b} : Atom{kind, 0, b, a};
}

}  // namespace

Size::Size(int64_t constant, std::vector<Term> terms) : constant_(constant) {
  if (!std::ranges::is_sorted(terms, term_less)) std::ranges::sort(terms, term_less);
  std::vector<Term> merged;
  merged.reserve(terms.size());
  for (Term& term : terms) {
    if (term.factors.empty()) {
      constant_ = checked_add(constant_, term.coefficient);
    } else if (!merged.empty() && factor_order(merged.back(), term) == 0) {
      merged.back().coefficient = checked_add(merged.back().coefficient, term.coefficient);
    } else {
      merged.push_back(std::move(term));
    }
  }
  std::erase_if(merged, [](const Term& term) { return term.coefficient == 0; });
  if (!merged.empty()) terms_ = std::make_shared<const std::vector<Term>>(std::move(merged));
  require<UnsupportedError>(length() <= kMaxLength, "a size expression has more than {} factors", kMaxLength);
}

Size::Size(Atom atom) : constant_(0) {
  atom.range = atom_bounds(atom, {});
  atom.length = 1 + atom.left.length() + atom.right.length();
  require<UnsupportedError>(atom.length <= kMaxNestedLength, "a size expression nests more than {} factors",
                            kMaxNestedLength);
  terms_ = std::make_shared<const std::vector<Term>>(1, Term{1, {std::move(atom)}});
}

Size Size::symbol_in(int index, Interval range) { return Size(Atom{Atom::Kind::kSymbol, index, {}, {}, range}); }

int64_t Size::length() const {
  int64_t total = 0;
  for (const Term& term : terms()) {
    for (const Atom& atom : term.factors) total += atom.length;
  }
  return total;
}

int64_t Size::constant() const {
  ensure(is_constant(), "a size is symbolic where a constant is needed");
  return constant_;
}

int Size::symbol_index() const {
  const Atom* atom = sole_atom(*this, Atom::Kind::kSymbol);
  if (!atom || constant_ != 0) internal_error("a size is not a bare symbol");
  return atom->symbol;
}

std::span<const Term> Size::terms() const { return terms_ ? std::span<const Term>(*terms_) : std::span<const Term>(); }

int64_t Size::evaluate_terms(std::span<const int64_t> symbols) const {
  int64_t sum = constant_;
  for (const Term& term : terms()) {
    int64_t product = term.coefficient;
    for (const Atom& atom : term.factors) product = saturating_multiply(product, atom_value(atom, symbols));
    sum = saturating_add(sum, product);
  }
  return sum;
}

Interval Size::bounds(std::span<const Interval> symbols) const {
  Interval sum{constant_, constant_};
  for (const Term& term : terms()) {
    Interval product{term.coefficient, term.coefficient};
    for (const Atom& atom : term.factors)
      product = over_corners(product, symbols.empty() ? atom.range : atom_bounds(atom, symbols), saturating_multiply);
    sum = {saturating_add(sum.low, product.low), saturating_add(sum.high, product.high)};
  }
  return sum;
}

bool Size::is_multiple_of(int64_t divisor) const {
  return constant_ % divisor == 0 &&
         std::ranges::all_of(terms(), [&](const Term& term) { return term.coefficient % divisor == 0; });
}

Size operator+(const Size& a, const Size& b) {
  if (!a.is_constant() && !b.is_constant()) {
    std::vector<Term> terms;
    terms.reserve(a.terms_->size() + b.terms_->size());
    std::ranges::merge(*a.terms_, *b.terms_, std::back_inserter(terms), term_less);
    return {checked_add(a.constant_, b.constant_), std::move(terms)};
  }
  Size sum = a.is_constant() ? b : a;
  sum.constant_ = checked_add(a.constant_, b.constant_);
  return sum;
}

Size sum_of(std::span<const Size> sizes) {
  int64_t constant = 0;
  std::vector<Term> terms;
  for (const Size& size : sizes) {
    constant = checked_add(constant, size.constant_);
    terms.insert(terms.end(), size.terms().begin(), size.terms().end());
    if (std::ssize(terms) <= 2 * kMaxLength) continue;
    const Size merged(0, std::move(terms));  // which refuses a sum that is really so long
    terms.assign(merged.terms().begin(), merged.terms().end());
  }
  return {constant, std::move(terms)};
}

Size operator*(const Size& a, const Size& b) {
  if (a.is_constant() && b.is_constant()) return checked_multiply(a.constant_, b.constant_);
  if (a == 1) return b;
  if (b == 1) return a;
  const auto [fewer, more] = std::minmax({a.terms().size(), b.terms().size()});
  require<UnsupportedError>(fewer <= 1 || fewer * more <= kMaxProductTerms, "a product of sizes has more than {} terms",
                            kMaxProductTerms);
  std::vector<Term> products;
  const std::vector<Term> right_terms = all_terms(b);
  for (const Term& left : all_terms(a)) {
    for (const Term& right : right_terms) {
      Term& product = products.emplace_back(checked_multiply(left.coefficient, right.coefficient));
      std::ranges::merge(left.factors, right.factors, std::back_inserter(product.factors), atom_less);
      require<UnsupportedError>(product.factors.size() <= kMaxFactorsInTerm, "a size has more than {} factors",
                                kMaxFactorsInTerm);
    }
  }
  return {0, std::move(products)};
}

std::optional<Size> exact_div(const Size& a, const Size& b) {
  if (b == 0) return std::nullopt;
  if (b == 1) return a;
  if (b == -1) return -a;
  if (a.is_constant() && b.is_constant()) {
    return a.constant_ % b.constant_ == 0 ? std::optional<Size>(a.constant_ / b.constant_) : std::nullopt;
  }
  const std::vector<Term> divisors = all_terms(b);
  if (divisors.size() == 1) {  // term by term, which unlike long division takes no quadratic time
    std::vector<Term> parts;
    for (const Term& term : all_terms(a)) {
      std::optional<Term> part = term_quotient(term, divisors[0]);
      if (!part) return std::nullopt;
      parts.push_back(std::move(*part));
    }
    return Size(0, std::move(parts));
  }
  Size quotient;
  for (Size rest = a; rest != 0;) {
    std::optional<Term> part = rest.is_constant() ? std::nullopt : term_quotient(rest.terms().back(), divisors.back());
    if (!part) return std::nullopt;
    const Size step(0, {std::move(*part)});
    quotient = quotient + step;
    rest = rest - step * b;
  }
  return quotient;
}

Size floor_div(const Size& a, const Size& b) {
  if (b == 0 || (a.is_constant() && b.is_constant())) return floor_quotient(a.constant_, b.constant_);
  if (!b.is_constant() || b.constant_ < 0) {
    // Cancelling a divisor that may be 0 would change what x / 0 gives.
    const auto quotient = b.is_constant() || b.bounds().low > 0 ? exact_div(a, b) : std::nullopt;
    return quotient ? *quotient : Size(Atom{Atom::Kind::kFloorDiv, 0, a, b});
  }
  // floor((d q + r) / d) = q + floor(r / d)
  const int64_t divisor = b.constant_;
  std::vector<Term> whole;
  for (const Term& term : a.terms()) {
    if (term.coefficient % divisor == 0) whole.push_back({term.coefficient / divisor, term.factors});
  }
  Size quotient(floor_quotient(a.constant_, divisor), std::move(whole));
  const Size rest = a - quotient * divisor;
  if (rest.is_constant()) return quotient;
  // floor((floor(x / c) + k) / d) = floor((x + c k) / (c d)), which keeps a stack of strided layers flat.
  if (const Atom* inner = sole_atom(rest, Atom::Kind::kFloorDiv); inner && inner->right.bounds().low > 0) {
    return quotient + floor_div(inner->left + inner->right * rest.constant_, inner->right * divisor);
  }
  return quotient + Size(Atom{Atom::Kind::kFloorDiv, 0, rest, b});
}

bool is_at_most(const Size& a, const Size& b) {
  const Interval left = a.bounds();
  const Interval right = b.bounds();
  if (left.high <= right.low || a == b) return true;
  if (left.low > right.high) return false;
  if ((b - a).bounds().low >= 0) return true;
  if (const Atom* least = sole_atom(a, Atom::Kind::kMin)) {
    if (is_at_most(least->left + a.addend(), b) || is_at_most(least->right + a.addend(), b)) return true;
  }
  const Atom* greatest = sole_atom(b, Atom::Kind::kMax);
  return greatest && (is_at_most(a, greatest->left + b.addend()) || is_at_most(a, greatest->right + b.addend()));
}

Size min(const Size& a, const Size& b) {
  if (is_at_most(a, b)) return a;
  if (is_at_most(b, a)) return b;
  return Size(commutative_atom(Atom::Kind::kMin, a, b));
}

Size max(const Size& a, const Size& b) {
  if (is_at_most(a, b)) return b;
  if (is_at_most(b, a)) return a;
  return Size(commutative_atom(Atom::Kind::kMax, a, b));
}

std::strong_ordering structural_order(const Size& a, const Size& b) {
  if (a.terms_ != b.terms_) {
    const auto order = std::lexicographical_compare_three_way(
        a.terms().begin(), a.terms().end(), b.terms().begin(), b.terms().end(), [](const Term& x, const Term& y) {
          const auto by_factors = factor_order(x, y);
          return by_factors != 0 ? by_factors : x.coefficient <=> y.coefficient;
        });
    if (order != 0) return order;
  }
  return a.constant_ <=> b.constant_;
}

void for_each_symbol(const Size& size, const std::function<void(int)>& visit) {
  for (const Term& term : size.terms()) {
    for (const Atom& atom : term.factors) {
      if (atom.kind == Atom::Kind::kSymbol) visit(atom.symbol);
      for_each_symbol(atom.left, visit);
      for_each_symbol(atom.right, visit);
    }
  }
}

std::string format_as(const Size& size) {
  std::string text;
  for (const Term& term : size.terms()) {
    std::vector<std::string> factors;
    if (term.coefficient != 1) factors.push_back(std::to_string(term.coefficient));
    for (const Atom& atom : term.factors) factors.push_back(atom_text(atom));
    text += fmt::format("{}{}", text.empty() || term.coefficient < 0 ? "" : "+", fmt::join(factors, "*"));
  }
  if (text.empty()) return std::to_string(size.addend());
  return size.addend() == 0 ? text : fmt::format("{}{:+}", text, size.addend());
}

Size element_count(std::span<const Size> shape) {
  Size count = 1;
  for (const Size& size : shape) count = count * size;
  return count;
}

bool is_static(std::span<const Size> shape) { return std::ranges::all_of(shape, &Size::is_constant); }

Shape to_shape(std::span<const int64_t> sizes) { return {sizes.begin(), sizes.end()}; }

std::vector<int64_t> to_constants(std::span<const Size> shape) {
  ensure(is_static(shape), "a shape is symbolic where a static one is needed");
  return evaluate(shape, {});
}

std::vector<int64_t> evaluate(std::span<const Size> shape, std::span<const int64_t> symbols) {
  std::vector<int64_t> sizes(shape.size());
  std::ranges::transform(shape, sizes.begin(), [&](const Size& size) { return size.evaluate(symbols); });
  return sizes;
}

std::string to_string(std::span<const Size> shape) { return fmt::format("[{}]", fmt::join(shape, ",")); }
std::string to_string(std::span<const int64_t> shape) { return fmt::format("[{}]", fmt::join(shape, ",")); }

}  // namespace pumice
