// Prints the kernel IR as OpenCL C 1.2, one statement for each instruction.
//
// Integers are all held unsigned, where C defines overflow to wrap. The operations that care read them as signed.
#include "gpu/emit/opencl.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <set>
#include <string>
#include <string_view>

#include "base/check.hpp"

namespace pumice::gpu {
namespace {

// The built-in conversions need no support for arithmetic on halves, but work only through pointers.
constexpr std::string_view kUnpackHalf = R"(
float widen_half(ushort bits) { return vload_half(0, (const __private half*)&bits); }
)";
constexpr std::string_view kPackHalf = R"(
uint narrow_to_half(float value) {
  ushort bits;
  vstore_half_rte(value, 0, (__private half*)&bits);
  return bits;
}
)";

// How each dialect exchanges words among lanes, and adds the products of signed bytes, or of unsigned by signed ones.
// Whole subgroups reach every shuffle together, as PTX requires with a full mask.
struct Dialect {
  std::string_view shuffle_extension;
  std::string_view shuffle;
  std::string_view dot_extension;
  std::string_view signed_dot;
  std::string_view mixed_dot;
};

// In the order of OpenClDialect.
constexpr auto kDialects = std::to_array<Dialect>({
    {.shuffle_extension = "cl_khr_subgroups",
     .shuffle = "x = sub_group_shuffle_xor(x, mask)",
     .signed_dot = "sum += as_uint(dot_4x8packed_ss_int(a, b))",
     .mixed_dot = "sum += as_uint(dot_4x8packed_us_int(a, b))"},
    {.shuffle_extension = "cl_intel_subgroups", .shuffle = "x = intel_sub_group_shuffle_xor(x, mask)"},
    {.dot_extension = "cl_arm_integer_dot_product_int8",
     .signed_dot = "sum += as_uint(arm_dot(as_char4(a), as_char4(b)))"},
    {.shuffle = R"(asm volatile("shfl.sync.bfly.b32 %0, %0, %1, 31, 0xffffffff;" : "+r"(x) : "r"(mask)))",
     .signed_dot = R"(asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b)))",
     .mixed_dot = R"(asm("dp4a.u32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b)))"},
});

std::string enable(std::string_view extension) {
  return extension.empty() ? "" : fmt::format("#pragma OPENCL EXTENSION {} : enable\n", extension);
}

std::string define_shuffle(const Target& target) {
  const Dialect& dialect = kDialects.at(static_cast<size_t>(target.shuffle_dialect));
  return fmt::format("{}\nuint shuffle_word(uint x, uint mask) {{\n  {};\n  return x;\n}}\n",
                     enable(dialect.shuffle_extension), dialect.shuffle);
}

std::string define_dot(Dot kind, const Target& target) {
  const Dialect& dialect = kDialects.at(static_cast<size_t>(target.dot_dialect));
  const std::string_view statement = kind == Dot::kSignedBytes ? dialect.signed_dot : dialect.mixed_dot;
  ensure(kind != Dot::kHalves && !statement.empty(), "a kernel has a dot product that its target lacks");
  return fmt::format("{}\nuint dot_product{}(uint a, uint b, uint sum) {{\n  {};\n  return sum;\n}}\n",
                     enable(dialect.dot_extension), static_cast<int>(kind), statement);
}

// How an operation is spelled: {0} to {2} are its operands, {signed} and {unsigned} the integer types of their width,
// and {immediate} the instruction's own. A class of operand without a spelling takes the general one.
struct Spelling {
  Op op;
  std::string_view general;
  std::string_view floating;
  std::string_view signed_integer;
  std::string_view boolean;

  std::string_view choose(Type type) const {
    std::string_view special;
    if (is_float(type)) special = floating;
    if (is_signed(type)) special = signed_integer;
    if (type == Type::kBool) special = boolean;
    return special.empty() ? general : special;
  }
};

// Dividing integers by 0, or the lowest by -1, traps on some devices, and compilers assume that it never happens.
// Indices are signed: where a loop steps an unsigned one backwards, NVIDIA's compiler reads outside the buffer.
constexpr auto kSpellings = std::to_array<Spelling>({
    {Op::kThread, "(uint)get_local_id(0)"},
    {Op::kWorkgroup, "(uint)get_group_id({immediate}) + (uint)get_global_offset({immediate})"},
    {Op::kAdd, "{0} + {1}"},
    {Op::kSub, "{0} - {1}"},
    {Op::kMul, "{0} * {1}"},
    {Op::kDiv, "{1} == 0 ? 0 : {0} / {1}", "{0} / {1}",
     "{1} + 1 <= 1 ? {0} * {1} : as_{unsigned}(as_{signed}({0}) / as_{signed}({1}))"},
    {Op::kRem, "{1} == 0 ? 0 : {0} % {1}"},
    {Op::kNeg, "-{0}"},
    {.op = Op::kNot, .general = "~{0}", .boolean = "!{0}"},
    {Op::kAnd, "{0} & {1}"},
    {Op::kOr, "{0} | {1}"},
    {Op::kXor, "{0} ^ {1}"},
    {Op::kShiftLeft, "{0} << {1}"},
    {Op::kShiftRight, "{0} >> {1}", {}, "as_{unsigned}(as_{signed}({0}) >> {1})"},
    {Op::kMin, "min({0}, {1})", "fmin({0}, {1})", "as_{signed}({0}) < as_{signed}({1}) ? {0} : {1}"},
    {Op::kMax, "max({0}, {1})", "fmax({0}, {1})", "as_{signed}({0}) < as_{signed}({1}) ? {1} : {0}"},
    {Op::kAbs, "fabs({0})", {}, "as_{signed}({0}) < 0 ? -{0} : {0}"},
    {Op::kFloor, "floor({0})"},
    {Op::kCeil, "ceil({0})"},
    {Op::kRound, "rint({0})"},
    {Op::kSqrt, "sqrt({0})"},
    {Op::kExp, "exp({0})"},
    {Op::kExp2, "exp2({0})"},
    {Op::kLog, "log({0})"},
    {Op::kFma, "fma({0}, {1}, {2})"},
    {Op::kDot, "dot_product{immediate}({0}, {1}, {2})"},
    {Op::kEqual, "{0} == {1}"},
    {Op::kLess, "{0} < {1}", {}, "as_{signed}({0}) < as_{signed}({1})"},
    {Op::kLessEqual, "{0} <= {1}", {}, "as_{signed}({0}) <= as_{signed}({1})"},
    {Op::kSelect, "{0} ? {1} : {2}"},
    {Op::kExtract, "{0}.s{immediate}"},
    {Op::kPackHalves, "narrow_to_half({0}) | narrow_to_half({1}) << 16"},
    {Op::kUnpackHalf, "widen_half((ushort)({0} >> 16 * {immediate}))"},
    {Op::kShuffleXor, "shuffle_word({0}, {1})", "as_float(shuffle_word(as_uint({0}), {1}))"},
    {Op::kRead, "{0}"},
    {Op::kLoad, "a{immediate}[as_int({0})]"},

    {Op::kWrite, "{0} = {1};"},
    {Op::kStore, "a{immediate}[as_int({0})] = {1};"},
    {Op::kAtomicAnd, "atomic_and(a{immediate} + as_int({0}), {1});"},
    {Op::kAtomicOr, "atomic_or(a{immediate} + as_int({0}), {1});"},
    {Op::kBarrier, "barrier(CLK_LOCAL_MEM_FENCE);"},
    {Op::kIf, "if ({0}) {{"},
    {Op::kEndIf, "}}"},
    {Op::kBreakIf, "if ({0}) break;"},
    {Op::kEndLoop, "}}"},
});

std::string_view signed_name(Type type) { return is_64_bit(type) ? "long" : "int"; }
std::string_view unsigned_name(Type type) { return is_64_bit(type) ? "ulong" : "uint"; }

std::string constant(Type type, uint64_t bits) {
  if (type == Type::kBool) return bits != 0 ? "true" : "false";
  std::string number = is_64_bit(type) ? fmt::format("{}ul", bits) : fmt::format("{}u", bits & UINT32_MAX);
  if (!is_float(type)) return number;
  return fmt::format("as_{}({})", type == Type::kF64 ? "double" : "float", number);  // exact, even for NaN
}

class Emitter {
 public:
  Emitter(const KernelIr& kernel, const Target& target) : kernel_(kernel), target_(target) {}

  OpenClKernel run(int bindings) && {
    std::vector<bool> writes(bindings);
    for (size_t id = 0; id < kernel_.arrays.size(); ++id) {
      const ArrayDeclaration& array = kernel_.arrays[id];
      if (array.binding && array.is_written) writes.at(*array.binding) = true;
      declare(array, id);
    }
    for (const Instruction& instruction : kernel_.instructions) names_.push_back(emit(instruction));
    return {fmt::format("{}\n{} {{\n{}}}\n", preamble(), signature(writes), body_), writes, kernel_.threads,
            kernel_.uses_subgroups(),
            shuffles_in(OpenClDialect::kKhronos) || (!dots_.empty() && target_.dot_dialect == OpenClDialect::kKhronos)};
  }

 private:
  bool shuffles_in(OpenClDialect dialect) const {
    return target_.shuffle_dialect == dialect && kernel_.uses_subgroups();
  }

  std::string preamble() const {
    std::string text = "#pragma OPENCL FP_CONTRACT OFF\n";
    if (uses_f64_) text += enable("cl_khr_fp64");
    if (kernel_.uses(Op::kUnpackHalf)) text += kUnpackHalf;
    if (kernel_.uses(Op::kPackHalves)) text += kPackHalf;
    if (kernel_.uses_subgroups()) text += define_shuffle(target_);
    for (const Dot kind : dots_) text += define_dot(kind, target_);
    return text;
  }

  // Bindings may lie in one buffer, but a step never reads what it writes.
  std::string signature(const std::vector<bool>& writes) const {
    std::vector<std::string> parameters;
    for (size_t i = 0; i < writes.size(); ++i) {
      parameters.push_back(
          fmt::format("\n    __global {0}uchar* restrict buffer{1}, ulong offset{1}", writes[i] ? "" : "const ", i));
    }
    std::string attributes = fmt::format("reqd_work_group_size({}, 1, 1)", kernel_.threads);
    if (shuffles_in(OpenClDialect::kIntel))
      attributes += fmt::format(", intel_reqd_sub_group_size({})", target_.subgroup_size);
    return fmt::format("__kernel __attribute__(({})) void run({})", attributes, fmt::join(parameters, ","));
  }

  std::string_view name_of(Type type) {
    switch (type) {
      case Type::kBool:
        return "bool";
      case Type::kI32:
      case Type::kU32:
      case Type::kI64:
      case Type::kU64:
        return unsigned_name(type);
      case Type::kF32:
        return "float";
      case Type::kF64:
        require<UnsupportedError>(target_.float64, "the device has no f64");
        uses_f64_ = true;
        return "double";
      case Type::kU8:
        return "uchar";
      case Type::kU16:
        return "ushort";
      case Type::kU32x2:
        return "uint2";
      case Type::kU32x4:
        return "uint4";
      default:
        internal_error("a kernel uses a type that OpenCL C lacks");
    }
  }

  void line(std::string_view text) {
    if (text.starts_with('}')) --indent_;
    body_.append(2 * indent_, ' ').append(text) += '\n';
    if (text.ends_with('{')) ++indent_;
  }

  void declare(const ArrayDeclaration& array, size_t id) {
    const std::string_view element = name_of(array.element);
    if (!array.binding) {
      // Without this, PoCL moves a load past the barriers to where its value is used, and reads what was stored since.
      line(fmt::format("{}__local {} a{}[{}];", target_.has_fragile_barriers ? "volatile " : "", element, id,
                       array.length));
      return;
    }
    const std::string pointer = fmt::format("__global {}{}*", array.is_written ? "" : "const ", element);
    line(fmt::format("{0} a{1} = ({0})(buffer{2} + offset{2});", pointer, id, *array.binding));
  }

  std::string convert(const std::string& value, Type from, Type to) {
    const std::string source = is_signed(from) ? fmt::format("as_{}({})", signed_name(from), value) : value;
    if (is_float(from) && is_signed(to)) return fmt::format("({})({}){}", name_of(to), signed_name(to), source);
    return fmt::format("({}){}", name_of(to), source);
  }

  std::string spell(const Instruction& instruction, std::vector<std::string> operands) {
    const Type from = operands.empty() ? Type::kVoid : kernel_.instructions[instruction.operands[0]].type;
    switch (instruction.op) {
      case Op::kVariable:
        return fmt::format("({})(0)", name_of(instruction.type));  // using an unset one would be undefined
      case Op::kConvert:
        return convert(operands[0], from, instruction.type);
      case Op::kBitcast:
        return fmt::format("as_{}({})", name_of(instruction.type), operands[0]);
      case Op::kCompose:
        return fmt::format("({})({})", name_of(instruction.type), fmt::join(operands, ", "));
      default:
        break;
    }
    const auto* spelling = std::ranges::find(kSpellings, instruction.op, &Spelling::op);
    ensure(spelling != kSpellings.end(), "an operation has no spelling in OpenCL C");
    operands.resize(3);
    return fmt::format(fmt::runtime(spelling->choose(from)), operands[0], operands[1], operands[2],
                       fmt::arg("signed", signed_name(from)), fmt::arg("unsigned", unsigned_name(from)),
                       fmt::arg("immediate", instruction.immediate));
  }

  // Returns what stands for the instruction's value.
  std::string emit(const Instruction& instruction) {
    std::vector<std::string> operands;
    for (const ValueId operand : instruction.operands) operands.push_back(names_[operand]);
    std::string name = fmt::format("v{}", names_.size());
    if (instruction.type == Type::kVoid) {
      line(spell(instruction, std::move(operands)));
      // PoCL miscompiles a branch on which threads differ, if nothing stands between it and a barrier.
      if (instruction.op == Op::kBarrier && target_.has_fragile_barriers) line("mem_fence(CLK_LOCAL_MEM_FENCE);");
      return name;
    }
    const std::string_view type = name_of(instruction.type);
    if (instruction.op == Op::kConstant) return constant(instruction.type, instruction.immediate);
    if (instruction.op == Op::kDot) dots_.insert(static_cast<Dot>(instruction.immediate));
    if (instruction.op == Op::kLoop) {
      line(fmt::format("for (uint {0} = {1}; {0} < {2}; {0} += {3}) {{", name, operands[0], operands[1], operands[2]));
    } else {
      line(fmt::format("{} {} = {};", type, name, spell(instruction, std::move(operands))));
    }
    return name;
  }

  const KernelIr& kernel_;
  const Target& target_;
  std::vector<std::string> names_;  // by instruction
  std::string body_;
  size_t indent_ = 1;
  bool uses_f64_ = false;
  std::set<Dot> dots_;
};

}  // namespace

OpenClKernel emit_opencl(const KernelIr& kernel, int bindings, const Target& target) {
  return Emitter(kernel, target).run(bindings);
}

}  // namespace pumice::gpu
