// What the builder does about sizes that it cannot prove: it requires them, guesses them, or leaves them open.
#include <algorithm>

#include "graph/builder.hpp"
#include "graph/source.hpp"

namespace pumice {
namespace {

// An expression that is longer than this is given a symbol of its own, at the cost of a wait for the device.
constexpr int64_t kMaxUnabbreviatedLength = 48;

bool are_unequal(const Size& a, const Size& b) {
  const Interval left = a.bounds();
  const Interval right = b.bounds();
  if (left.high < right.low || right.high < left.low) return true;
  // The ends of the 64-bit range cannot be stepped past.
  return a.addend() < INT64_MAX && b.addend() < INT64_MAX && (is_at_most(a + 1, b) || is_at_most(b + 1, a));
}

// Whether it is a sum of products of distinct sizes, as a count of elements or bytes is. One of those passes 64 bits
// only if it counts over 2^40 elements.
bool is_like_a_count(const Size& size) {
  constexpr int64_t kMaxCoefficient = 1 << 20;
  const auto is_size = [](const Size::Atom& atom) { return atom.range.low > INT64_MIN; };
  const auto is_same = [](const Size::Atom& a, const Size::Atom& b) {
    return a.kind == b.kind && a.symbol == b.symbol && a.left == b.left && a.right == b.right;
  };
  return size.addend() >= -kMaxElements && size.addend() <= kMaxElements &&
         std::ranges::all_of(size.terms(), [&](const Size::Term& term) {
           return term.coefficient >= -kMaxCoefficient && term.coefficient <= kMaxCoefficient &&
                  std::ranges::all_of(term.factors, is_size) &&
                  std::ranges::adjacent_find(term.factors, is_same) == term.factors.end();
         });
}

}  // namespace

const Size& simpler(const Size& a, const Size& b) {
  if (a.is_constant() || b.is_constant()) return a.is_constant() ? a : b;
  // A cache's length is a sum and its mask's a bare symbol. It is the mask that can take another size at no cost.
  const auto is_sum = [](const Size& size) { return size.terms().size() > 1 || size.addend() > 0; };
  if (is_sum(a) != is_sum(b)) return is_sum(a) ? a : b;
  return format_as(b).size() < format_as(a).size() ? b : a;
}

void Builder::guard(Guard guard) {
  std::vector<Guard>& guards = is_region_ && guessing_ == Guessing::kNone ? graph_.guards : guards_;
  if (std::ranges::find(guards, guard) == guards.end()) guards.push_back(std::move(guard));
}

bool Builder::assume_equal(const Size& a, const Size& b) {
  if (a == b) return true;
  if (are_unequal(a, b)) return false;
  guard(structural_order(a, b) < 0 ? Guard{Guard::Kind::kEqual, a, b} : Guard{Guard::Kind::kEqual, b, a});
  return true;
}

bool Builder::assume_at_most(const Size& a, const Size& b) {
  if (is_at_most(a, b)) return true;
  if (is_at_most(b + 1, a)) return false;
  guard({Guard::Kind::kAtMost, a, b});
  return true;
}

bool Builder::assume_broadcasts(const Size& from, const Size& to) {
  if (from == 1 || guess_equal(from, to)) return true;
  if (to == 1 || are_unequal(from, to)) return assume_equal(from, 1);
  if (are_unequal(from, 1)) return assume_equal(from, to);
  guard({Guard::Kind::kBroadcasts, from, to});
  return true;
}

bool Builder::assume(const Guard& guard) {
  if (guard.kind == Guard::Kind::kBroadcasts) return assume_broadcasts(guard.left, guard.right);
  return guard.kind == Guard::Kind::kEqual ? assume_equal(guard.left, guard.right)
                                           : assume_at_most(guard.left, guard.right);
}

bool Builder::is_read(const Size& size) const {
  bool is_found = false;
  if (guessing_ != Guessing::kNone && !size.is_constant())
    for_each_symbol(size, [&](int symbol) { is_found = is_found || symbol >= first_read_symbol_; });
  return is_found;
}

bool Builder::may_guess(const Size& a, const Size& b) const {
  return guessing_ == Guessing::kAll || (guessing_ == Guessing::kCallSizes && !is_read(a) && !is_read(b));
}

bool Builder::guess_equal(const Size& a, const Size& b) { return a == b || (may_guess(a, b) && assume_equal(a, b)); }

bool Builder::guess_at_most(const Size& a, const Size& b) {
  return may_guess(a, b) ? assume_at_most(a, b) : is_at_most(a, b);
}

bool Builder::decide_at_most(const Size& a, const Size& b) {
  if (guessing_ == Guessing::kNone && !is_at_most(a, b) && !is_at_most(b + 1, a)) throw NeedsHost{};
  return assume_at_most(a, b);
}

// A tensor's elements wrap, but a size's value saturates at 64 bits. So the very ends of the type count as overflow.
bool Builder::guess_no_overflow(const Size& value, DType dtype) {
  if (value.is_constant()) return true;
  const Interval range = value.bounds();
  const int64_t lowest = Scalar::lowest(dtype).integer();
  const int64_t highest = Scalar::highest(dtype).integer();
  const bool may_be_low = range.low < lowest || range.low == INT64_MIN;
  const bool may_be_high = range.high > highest || range.high == INT64_MAX;
  if (!may_be_low && !may_be_high) return true;
  if (!may_guess(value, 0) && !(dtype == DType::kI64 && is_like_a_count(value))) return false;
  if (may_be_low) guard({Guard::Kind::kAtMost, lowest + 1, value});
  if (may_be_high) guard({Guard::Kind::kAtMost, value, highest - 1});
  return true;
}

Size Builder::choose(const Size& a, const Size& b, const Size& likely, const Size& otherwise) {
  if (likely == otherwise || guess_at_most(a, b)) return likely;
  if (is_at_most(b + 1, a)) return otherwise;
  if (guessing_ == Guessing::kNone) return keep_open({Choice::Kind::kAtMost, a, b, likely, otherwise});
  if (likely == a && otherwise == b) return abbreviate(min(a, b));
  if (likely == b && otherwise == a) return abbreviate(max(a, b));
  const Size is_likely = min(max(b - a + 1, 0), 1);
  return abbreviate(likely * is_likely + otherwise * (1 - is_likely));
}

Size Builder::likely_min(const Size& likely, const Size& other) {
  return is_at_most(other, likely) ? other : choose(likely, other, likely, other);
}

Size Builder::likely_max(const Size& likely, const Size& other) {
  return is_at_most(likely, other) ? other : choose(other, likely, likely, other);
}

Size Builder::broadcast_size(const Size& a, const Size& b) {
  if (a == 1 || b == 1) return a == 1 ? b : a;
  if (a == b) return a;
  if (guess_equal(a, b)) return simpler(a, b);
  if (are_unequal(a, 1)) return are_unequal(b, 1) ? simpler(a, b) : a;
  if (are_unequal(b, 1)) return b;
  if (guessing_ != Guessing::kNone) return abbreviate(max(a, b) * min(min(a, b), 1));

  // Broadcasting with the same size again changes nothing, which lets a loop's carried values keep their shapes.
  const auto includes = [&](const Size& result, const Size& part) {
    const Size::Atom& atom = result.terms()[0].factors[0];
    if (atom.symbol >= 0) return false;
    const size_t position = -1 - atom.symbol;
    const Choice& choice = (*choices_)[position];
    return choice.kind == Choice::Kind::kBroadcast && result == choice.symbol(position) &&
           (choice.left == part || choice.right == part);
  };
  if (includes(a, b)) return a;
  // Outside regions the order is kept, since it decides which size a reader takes for both.
  if (!is_region_) return keep_open({Choice::Kind::kBroadcast, a, b});
  if (includes(b, a)) return b;
  Choice swapped{Choice::Kind::kBroadcast, b, a};
  const bool is_known = std::ranges::find(*choices_, swapped) != choices_->end();
  return keep_open(is_known ? std::move(swapped) : Choice{Choice::Kind::kBroadcast, a, b});
}

Size Builder::keep_open(Choice choice) {
  const size_t position = std::ranges::find(*choices_, choice) - choices_->begin();
  if (position == choices_->size()) choices_->push_back(std::move(choice));
  return (*choices_)[position].symbol(position);
}

// Each choice names the sizes before it several times, so a chain of them would double in length at each link.
Size Builder::abbreviate(const Size& size) {
  if (size.length() <= kMaxUnabbreviatedLength || reading_ == Reading::kNone) return size;
  const auto known = std::ranges::find(abbreviations_, size, &std::pair<Size, Size>::first);
  if (known != abbreviations_.end()) return known->second;
  const Size symbol = new_symbols_for(size_scalar(DType::kI64, size), !is_at_most(0, size))[0];
  return abbreviations_.emplace_back(size, symbol).second;
}

}  // namespace pumice
