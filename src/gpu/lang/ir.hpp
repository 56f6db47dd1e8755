// The kernel IR: a flat list of typed instructions with structured control flow, which an emitter prints in one pass.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "base/target.hpp"

namespace pumice::gpu {

enum class Type : uint8_t {
  kVoid,
  kBool,
  kI32,
  kU32,
  kI64,
  kU64,
  kF32,
  kF64,
  kU8,  ///< In memory only, as is kU16: loads give kU32, and stores take it.
  kU16,
  kU32x2,
  kU32x4,
  kLeftFragment,   ///< [m,k], of the target's `fragment_dtype`
  kRightFragment,  ///< [k,n], likewise
  kSumFragment,    ///< [m,n], of f32, or of i32 where those hold i8
};

constexpr bool is_float(Type type) { return type == Type::kF32 || type == Type::kF64; }
constexpr bool is_fragment(Type type) { return type >= Type::kLeftFragment; }
constexpr bool is_signed(Type type) { return type == Type::kI32 || type == Type::kI64; }
constexpr bool is_64_bit(Type type) { return type == Type::kI64 || type == Type::kU64 || type == Type::kF64; }

constexpr int bytes_of(Type element) {
  switch (element) {
    case Type::kU8:
      return 1;
    case Type::kU16:
      return 2;
    case Type::kU32x2:
      return 8;
    case Type::kU32x4:
      return 16;
    default:
      return is_64_bit(element) ? 8 : 4;
  }
}

/// Each float operation rounds once, as written: emitters may not contract or reorder any that is not relaxed.
enum class Op : uint8_t {
  kConstant,   ///< immediate: the bits. A fragment is filled with them.
  kThread,     ///< The index within the workgroup. Subgroups are runs of consecutive threads.
  kWorkgroup,  ///< immediate: the axis

  // Of one type, and meaning what suits it.
  kAdd,  ///< The immediate of this and of kMul is a Rounding.
  kSub,
  kMul,
  kDiv,
  kRem,  ///< Unsigned only.
  kNeg,
  kNot,
  kAnd,
  kOr,
  kXor,
  kShiftLeft,
  kShiftRight,
  kMin,  ///< With a NaN, this and kMax may give either operand.
  kMax,
  kAbs,
  kFloor,
  kCeil,
  kRound,
  kSqrt,
  kExp,
  kExp2,
  kLog,
  kFma,       ///< An exception: a driver may round the product too.
  kResidual,  ///< (a, q, b): exactly a - q * b, for a float quotient q of a and b that is a few last places off.
  kDot,       ///< (word, word, sum). immediate: a Dot, which says what the words hold.
  kEqual,
  kLess,
  kLessEqual,
  kSelect,

  kConvert,  ///< By value. A float must be in the integer's range.
  kBitcast,
  /// A fragment takes the thread's own elements. Those of 16 bits come in words, and bit i of the immediate says which
  /// half of operand i is meant. Fragments of bytes are only loaded, multiplied, subtracted and stored.
  kCompose,
  kExtract,     ///< immediate: the component, or of a fragment the thread's own element, which comes as f32
  kPackHalves,  ///< (f32, f32) -> u32, rounding as the device likes
  kUnpackHalf,  ///< immediate: which half
  kFmaHalves,   ///< kFma on words of two f16 each, for a device that has fragments.

  kVariable,
  kRead,   ///< (variable)
  kWrite,  ///< (variable, value)

  // immediate: the array
  kLoad,           ///< (index)
  kStore,          ///< (index, value)
  kAtomicAnd,      ///< (index, value)
  kAtomicOr,       ///< (index, value)
  kLoadFragment,   ///< (index, pitch, constant: is column-major)
  kStoreFragment,  ///< (index, pitch, fragment), row-major

  kMultiplyFragments,  ///< (left, right, sum)
  kFragmentLength,     ///< How many elements of it each thread has.
  kShuffleXor,         ///< (value, mask)
  kBarrier,            ///< For the workgroup and its shared memory.

  kIf,
  kEndIf,
  kLoop,     ///< (first, end, step), unsigned. Its value is the counter, and its immediate an Unrolling.
  kBreakIf,  ///< (bool), directly in a loop
  kEndLoop,
};

/// A driver may fuse and regroup relaxed operations by the rules of real numbers, but never across one that is not.
enum class Rounding : uint8_t { kAsWritten, kRelaxed };

/// Two f16 each, with a sum in f32; or four bytes each, with a sum in i32. Of mixed bytes, the first word's are
/// unsigned.
enum class Dot : uint8_t { kHalves, kSignedBytes, kMixedBytes };

/// What a driver is asked to do with a loop. Each copy of a long body is code that a kernel must fetch from memory.
enum class Unrolling : uint8_t { kAny, kNone };

/// An index into a kernel's instructions. A value may be used up to the end of the block that defines it.
using ValueId = uint32_t;

struct Instruction {
  Op op = Op::kConstant;
  Type type = Type::kVoid;
  std::vector<ValueId> operands;
  uint64_t immediate = 0;

  bool is_relaxed() const {
    return (op == Op::kAdd || op == Op::kMul) && static_cast<Rounding>(immediate) == Rounding::kRelaxed;
  }
};

/// A view of a bound buffer, of which there may be several, or else an array in shared memory.
struct ArrayDeclaration {
  Type element = Type::kU32;
  std::optional<int> binding;
  int length = 0;  ///< Of a shared array.
  bool is_written = false;
};

struct KernelIr {
  int threads = 1;
  std::vector<ArrayDeclaration> arrays;
  std::vector<Instruction> instructions;

  bool uses(Op op) const;
  bool uses_fragments() const { return uses(Op::kMultiplyFragments) || uses(Op::kFragmentLength); }
  bool uses_subgroups() const { return uses(Op::kShuffleXor) || uses_fragments(); }
};

}  // namespace pumice::gpu
