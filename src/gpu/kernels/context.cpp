// What every generator works with: the kernel under construction, the step's sizes, and its tensors.
#include "gpu/kernels/context.hpp"

#include <algorithm>
#include <bit>

#include "base/check.hpp"
#include "gpu/kernels/elements.hpp"

namespace pumice::gpu {
namespace {

// Every device takes a grid this wide. Longer ones fold into a second axis.
constexpr uint32_t kGridWidth = 65535;

// A plan has more symbols than this only if many inputs have sizes of their own, as those of a wide concatenation may.
// Each of its kernels would be too long to compile if it loaded them all, or spelled out their sum.
constexpr size_t kMaxPreloadedSymbols = 32;
constexpr size_t kMinTermsInLoop = 16;

// The index of a term's factor, if that is a symbol.
std::optional<int> symbol_at(const Size::Term& term, size_t place) {
  const bool is_symbol = place < term.factors.size() && term.factors[place].kind == Size::Atom::Kind::kSymbol;
  return is_symbol ? std::optional(term.factors[place].symbol) : std::nullopt;
}

// How many of the first terms are the same but for one factor, whose symbols count up in even steps.
struct SymbolRun {
  size_t length = 1;
  size_t place = 0;  // of that factor
  int first = 0;
  int step = 0;
};

SymbolRun symbol_run(std::span<const Size::Term> terms) {
  const Size::Term& head = terms[0];
  for (size_t place = 0; place < head.factors.size() && terms.size() >= kMinTermsInLoop; ++place) {
    const std::optional<int> first = symbol_at(head, place);
    const std::optional<int> second = symbol_at(terms[1], place);
    if (!first || !second || *second <= *first) continue;
    SymbolRun run{1, place, *first, *second - *first};
    const auto continues = [&](const Size::Term& term) {
      if (term.coefficient != head.coefficient || term.factors.size() != head.factors.size()) return false;
      for (size_t i = 0; i < head.factors.size(); ++i) {
        const std::optional<int> wanted =
            i == place ? run.first + run.step * static_cast<int>(run.length) : symbol_at(head, i);
        if (!wanted || symbol_at(term, i) != wanted) return false;
      }
      return true;
    };
    while (run.length < terms.size() && continues(terms[run.length])) ++run.length;
    if (run.length >= kMinTermsInLoop) return run;
  }
  return {};
}

Type words_type(int words) {
  if (words == 1) return Type::kU32;
  return words == 2 ? Type::kU32x2 : Type::kU32x4;
}

}  // namespace

int64_t Job::typical(const Size& size) const {
  const int64_t top = most(size);
  if (size.is_constant() || top <= 1) return top;
  if (top <= 128) return top <= 32 ? 32 : 128;
  // In a size such as batch * pixels only the symbol is rounded up: the exact factor decides how tiles fill cores.
  const int64_t unit = size.addend() == 0 && size.terms().size() == 1 ? std::abs(size.terms()[0].coefficient) : 1;
  return unit * static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(ceil_div(top, unit))));
}

int Job::largest_workgroup() const {
  return static_cast<int>(std::bit_floor(static_cast<unsigned>(target.max_workgroup_threads)));
}

int Job::count_pages(plan::TensorId tensor) const {
  if (tensor == plan::kScratch) return 1;
  const uint64_t bytes = plan::reserved_bytes(plan.tensors[tensor], capacity);
  return bytes <= target.max_binding_bytes ? 1 : static_cast<int>(ceil_div(bytes, plan::page_bytes(target)));
}

std::vector<Page> Job::pages_of(std::span<const plan::TensorId> tensors) const {
  std::vector<Page> pages;
  for (const plan::TensorId tensor : tensors) {
    for (int index = 0, count = count_pages(tensor); index < count; ++index) pages.push_back({tensor, index});
  }
  return pages;
}

Context::Context(const Job& job, int threads, std::vector<ArrayDeclaration> arrays)
    : job(job), k(threads, std::move(arrays)) {
  // Loaded here, where they are in scope for the whole kernel. The driver drops those that are not used.
  // A symbol that can only be 1 becomes a constant, with which much index arithmetic folds.
  if (job.capacity.size() > kMaxPreloadedSymbols) return;
  for (size_t i = 0; i < job.capacity.size(); ++i)
    symbols_.push_back(job.capacity[i] == Interval{1, 1} ? 1 : read(plan::Plan::kSymbols, Type::kU32, 2 * i));
}

Expr Context::size(const Size& size) {
  const Interval range = size.bounds(job.capacity);
  if (range.low < INT32_MIN || range.high > INT32_MAX)
    fail<UnsupportedError>("the size {} needs more than 32 bits", size);
  Expr sum = size.addend();
  const auto sum_in_loop = [&](const SymbolRun& run) -> Expr {
    const Var total = k.var(k.value(0, Type::kU32));
    const auto add = [&](Expr symbol) { total += read(plan::Plan::kSymbols, Type::kU32, symbol * 2); };
    k.loop(run.first, run.first + run.step * static_cast<int>(run.length), run.step, add, Unrolling::kNone);
    return total;
  };
  for (std::span<const Size::Term> terms = size.terms(); !terms.empty();) {
    const SymbolRun run = symbol_run(terms);
    Expr product = terms[0].coefficient;
    for (size_t place = 0; place < terms[0].factors.size(); ++place)
      product = product * (run.length > 1 && place == run.place ? sum_in_loop(run) : atom(terms[0].factors[place]));
    sum = sum + product;
    terms = terms.subspan(run.length);
  }
  return sum;
}

Expr Context::atom(const Size::Atom& atom) {
  using enum Size::Atom::Kind;
  if (atom.kind == kSymbol) {
    if (!symbols_.empty()) return symbols_[atom.symbol];
    return job.capacity[atom.symbol] == Interval{1, 1} ? 1 : read(plan::Plan::kSymbols, Type::kU32, 2 * atom.symbol);
  }
  if (atom.kind == kFloorDiv && is_at_most(0, atom.left) && is_at_most(1, atom.right))
    return size(atom.left) / size(atom.right);
  const auto as_signed = [&](const Size& side) { return bitcast(k.value(size(side), Type::kU32), Type::kI32); };
  const Expr a = as_signed(atom.left);
  const Expr b = as_signed(atom.right);
  if (atom.kind != kFloorDiv) return bitcast(atom.kind == kMin ? min(a, b) : max(a, b), Type::kU32);
  const Expr quotient = a / select(b == 0, 1, b);
  const Expr rounded_down = select((quotient * b != a) & ((a < 0) != (b < 0)), quotient - 1, quotient);
  return bitcast(select(b == 0, 0, rounded_down), Type::kU32);
}

Expr Context::offset(const plan::AxisLayout& axis, Expr index) {
  Expr total = 0;
  for (size_t i = axis.size(); i-- > 1;) {
    const Expr extent = size(axis[i].extent);
    total = total + index % extent * size(axis[i].stride);
    index = index / extent;
  }
  return axis.empty() ? total : total + index * size(axis[0].stride);
}

Expr Context::offset(const plan::Layout& layout, Expr first, Expr second) {
  return size(layout.offset) + offset(layout.axes[0], first) + offset(layout.axes[1], second);
}

Expr Context::offset(const plan::OperandLookup* lookup, Expr first, Expr second) {
  if (lookup == nullptr) return 0;
  const Expr index = load(lookup->indices.tensor, offset(lookup->indices.layout, first, second), 1)[0];
  return min(bitcast(max(index, 0), Type::kU32), size(lookup->extent) - 1) * size(lookup->stride);
}

void Context::for_each_workgroup(const Size& count, const std::function<void(Expr)>& body) {
  const uint32_t width = std::min(kGridWidth, job.target.max_workgroups[0]);
  const auto most = static_cast<uint64_t>(job.most(count));
  require<UnsupportedError>(ceil_div(most, width) <= job.target.max_workgroups[1], "it needs {} workgroups", most);
  workgroups_ = {static_cast<uint32_t>(std::min<uint64_t>(most, width)), static_cast<uint32_t>(ceil_div(most, width)),
                 1};
  if (count.is_constant() && most <= width) {
    body(k.workgroup(0));
    return;
  }
  const Expr index = k.workgroup(1) * width + k.workgroup(0);
  k.when(index < size(count), [&] { body(index); });
}

void Context::for_each_thread(const Size& count, const std::function<void(Expr)>& body) {
  for_each_workgroup(ceil_div(count, k.threads()), [&](Expr workgroup) {
    const Expr index = workgroup * k.threads() + k.thread();
    k.when(index < size(count), [&] { body(index); });
  });
}

int Context::bind(plan::TensorId tensor) {
  const auto position = static_cast<size_t>(std::ranges::find(bindings_, tensor) - bindings_.begin());
  if (position == bindings_.size()) bindings_.push_back(tensor);
  return job.count_bindings(std::span(bindings_).first(position));
}

void Context::in_page(plan::TensorId tensor, Type element, Expr index,
                      const std::function<void(Memory, Expr)>& access) {
  const int first = bind(tensor);
  const int pages = job.count_pages(tensor);
  if (pages == 1) {
    access(k.buffer(first, element), index);
    return;
  }
  const uint64_t length = plan::page_bytes(job.target) / bytes_of(element);
  for (int page = 0; page < pages; ++page) {
    k.when(index / length == page, [&] { access(k.buffer(first + page, element), index % length); });
  }
}

Expr Context::read(plan::TensorId tensor, Type element, Expr index) {
  const Var result = k.var(bytes_of(element) < 4 ? Type::kU32 : element);
  in_page(tensor, element, index, [&](Memory page, Expr place) { result = page[place]; });
  return result;
}

std::optional<Type> Context::narrow_type(int bytes) const {
  if (bytes == 1) return job.target.storage_8bit ? std::optional(Type::kU8) : std::nullopt;
  return job.target.storage_16bit ? std::optional(Type::kU16) : std::nullopt;
}

std::vector<Expr> Context::fetch(plan::TensorId tensor, Expr offset, int count) {
  const int bytes = count * static_cast<int>(size_of(job.dtype(tensor)));
  const Expr run = offset / count;
  if (bytes < 4) {
    if (const std::optional<Type> type = narrow_type(bytes)) return {read(tensor, *type, run)};
    return {(read(tensor, Type::kU32, run / (4 / bytes)) >> (run % (4 / bytes) * (8 * bytes))) &
            ((1 << (8 * bytes)) - 1)};
  }
  const int width = std::min(bytes / 4, 4);
  const int vectors = bytes / 4 / width;
  std::vector<Expr> words;
  for (int vector = 0; vector < vectors; ++vector) {
    const Expr loaded = read(tensor, words_type(width), run * vectors + vector);
    for (int i = 0; i < width; ++i) words.push_back(width == 1 ? loaded : extract(loaded, i));
  }
  return words;
}

Exprs Context::load(plan::TensorId tensor, Expr offset, int count) {
  return decode(job.dtype(tensor), fetch(tensor, offset, count), count);
}

void Context::store(plan::TensorId tensor, Expr offset, const Exprs& components) {
  const bool saturates = tensor != plan::kScratch && job.plan.tensors[tensor].saturates;
  const bool is_multiplied = job.operands().size() >= 2;
  const std::vector<Expr> words =
      is_multiplied && job.dtype(tensor) == DType::kBF16
          ? encode_computed_bf16(components)
          : encode(job.dtype(tensor), saturates ? saturate_to_f16(components) : components, job.target);
  const int bytes = static_cast<int>(components.size() * size_of(job.dtype(tensor)));
  const Expr run = offset / components.size();
  const auto write = [&](Op op, Type element, Expr index, Expr value) {
    in_page(tensor, element, index, [&](Memory page, Expr place) { page.update(op, place, value); });
  };
  if (bytes >= 4) {
    const int width = std::min(bytes / 4, 4);
    const int vectors = bytes / 4 / width;
    for (int vector = 0; vector < vectors; ++vector) {
      const std::span<const Expr> part = std::span(words).subspan(static_cast<size_t>(vector) * width, width);
      write(Op::kStore, words_type(width), run * vectors + vector,
            width == 1 ? part[0] : k.add(Op::kCompose, words_type(width), part));
    }
  } else if (const std::optional<Type> type = narrow_type(bytes)) {
    write(Op::kStore, *type, run, words[0]);
  } else {  // other threads own the rest of the word
    const Expr shift = run % (4 / bytes) * (8 * bytes);
    const Expr mask = k.value((1 << (8 * bytes)) - 1, Type::kU32) << shift;
    write(Op::kAtomicAnd, Type::kU32, run / (4 / bytes), ~mask);
    write(Op::kAtomicOr, Type::kU32, run / (4 / bytes), (words[0] << shift) & mask);
  }
}

Memory Context::exchange(Type element, int each) {
  const std::pair kind(element, each);
  if (!exchanges_.contains(kind)) exchanges_.emplace(kind, k.shared(element, each * k.threads()));
  return exchanges_.at(kind);
}

plan::Launch Context::finish(std::string name) const {
  return {{.name = std::move(name)}, bindings_, workgroups_, k.ir()};
}

bool has_runs(const plan::Layout& layout, size_t axis, int count) {
  if (count == 1) return true;
  if (layout.stride(axis) != 1 || !layout.offset.is_multiple_of(count)) return false;
  const plan::Digit* finest = &layout.axes[axis].back();
  return std::ranges::all_of(layout.axes, [&](const plan::AxisLayout& digits) {
    return std::ranges::all_of(digits, [&](const plan::Digit& digit) {
      return (&digit == finest ? digit.extent : digit.stride).is_multiple_of(count);
    });
  });
}

int power_of_two_above(int64_t count, int limit) {
  return static_cast<int>(std::bit_ceil(static_cast<uint64_t>(std::clamp<int64_t>(count, 1, limit))));
}

int longest_run(const Size& extent, int limit) {
  while (!extent.is_multiple_of(limit)) limit /= 2;
  return limit;
}

}  // namespace pumice::gpu
