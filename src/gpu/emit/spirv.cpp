// Prints the kernel IR as SPIR-V for Vulkan. Variables stay variables: drivers do the SSA work.
#include "gpu/emit/spirv.hpp"

#include <spirv/unified1/GLSL.std.450.h>

#include <algorithm>

#include "base/check.hpp"
#include "gpu/emit/spirv_module.hpp"

namespace pumice::gpu {
namespace {

using Section = SpirvModule::Section;
using enum spv::Op;

// How an operation is spelled for each class of operand.
template <typename Opcode>
struct Spelling {
  Op op;
  Opcode floating;
  Opcode signed_integer;
  Opcode unsigned_integer;
  Opcode boolean;

  Opcode choose(Type type) const {
    if (type == Type::kBool) return boolean;
    if (is_float(type)) return floating;
    return is_signed(type) ? signed_integer : unsigned_integer;
  }
};

constexpr auto kCoreSpellings = std::to_array<Spelling<spv::Op>>({
    {Op::kAdd, OpFAdd, OpIAdd, OpIAdd, OpNop},
    {Op::kSub, OpFSub, OpISub, OpISub, OpNop},
    {Op::kMul, OpFMul, OpIMul, OpIMul, OpNop},
    {Op::kDiv, OpFDiv, OpSDiv, OpUDiv, OpNop},
    {Op::kRem, OpNop, OpNop, OpUMod, OpNop},
    {Op::kNeg, OpFNegate, OpSNegate, OpSNegate, OpNop},
    {Op::kNot, OpNop, OpNot, OpNot, OpLogicalNot},
    {Op::kAnd, OpNop, OpBitwiseAnd, OpBitwiseAnd, OpLogicalAnd},
    {Op::kOr, OpNop, OpBitwiseOr, OpBitwiseOr, OpLogicalOr},
    {Op::kXor, OpNop, OpBitwiseXor, OpBitwiseXor, OpLogicalNotEqual},
    {Op::kShiftLeft, OpNop, OpShiftLeftLogical, OpShiftLeftLogical, OpNop},
    {Op::kShiftRight, OpNop, OpShiftRightArithmetic, OpShiftRightLogical, OpNop},
    {Op::kEqual, OpFOrdEqual, OpIEqual, OpIEqual, OpLogicalEqual},
    {Op::kLess, OpFOrdLessThan, OpSLessThan, OpULessThan, OpNop},
    {Op::kLessEqual, OpFOrdLessThanEqual, OpSLessThanEqual, OpULessThanEqual, OpNop},
    {Op::kSelect, OpNop, OpNop, OpNop, OpSelect},
});

constexpr auto kLibrarySpellings = std::to_array<Spelling<GLSLstd450>>({
    {Op::kMin, GLSLstd450FMin, GLSLstd450SMin, GLSLstd450UMin, {}},
    {Op::kMax, GLSLstd450FMax, GLSLstd450SMax, GLSLstd450UMax, {}},
    {Op::kAbs, GLSLstd450FAbs, GLSLstd450SAbs, {}, {}},
    {Op::kFloor, GLSLstd450Floor, {}, {}, {}},
    {Op::kCeil, GLSLstd450Ceil, {}, {}, {}},
    {Op::kRound, GLSLstd450RoundEven, {}, {}, {}},
    {Op::kSqrt, GLSLstd450Sqrt, {}, {}, {}},
    {Op::kExp, GLSLstd450Exp, {}, {}, {}},
    {Op::kExp2, GLSLstd450Exp2, {}, {}, {}},
    {Op::kLog, GLSLstd450Log, {}, {}, {}},
    {Op::kFma, GLSLstd450Fma, {}, {}, {}},
});

// SPV_VALVE_mixed_float_dot_product is newer than the SPIR-V headers that are packaged.
// NOLINTBEGIN(clang-analyzer-optin.core.EnumCastOutOfRange)
constexpr auto kHalfDotCapability = static_cast<spv::Capability>(6912);
constexpr auto kHalfDotOp = static_cast<spv::Op>(6916);
// NOLINTEND(clang-analyzer-optin.core.EnumCastOutOfRange)

class Emitter {
 public:
  Emitter(const KernelIr& kernel, const Target& target) : kernel_(kernel), target_(target) {}

  std::vector<uint32_t> run() && {
    for (const ArrayDeclaration& array : kernel_.arrays)
      arrays_.push_back(array.binding ? declare_buffer(array) : declare_shared(array));
    const uint32_t main = module_.new_id();
    const uint32_t signature = module_.type(OpTypeFunction, {type_of(Type::kVoid)});
    module_.add(Section::kLocals, OpFunction,
                {type_of(Type::kVoid), main, spv::FunctionControlMask::MaskNone, signature});
    module_.add(Section::kLocals, OpLabel, {module_.new_id()});
    for (const Instruction& instruction : kernel_.instructions) ids_.push_back(emit(instruction));
    code(OpReturn, {});
    code(OpFunctionEnd, {});
    write_header(main);
    return module_.finish();
  }

 private:
  // An open if or loop.
  struct Block {
    uint32_t merge = 0;
    uint32_t header = 0;
    uint32_t latch = 0;
    uint32_t counter = 0;
    uint32_t step = 0;
  };

  void write_header(uint32_t main) {
    // Cooperative matrices are defined only under the Vulkan memory model.
    module_.require(spv::Capability::Shader);
    if (uses_fragments_) module_.require(spv::Capability::VulkanMemoryModel, "SPV_KHR_vulkan_memory_model");
    module_.add(Section::kHeader, OpExtInstImport, with_string({library_}, "GLSL.std.450"));
    module_.add(
        Section::kHeader, OpMemoryModel,
        {spv::AddressingModel::Logical, uses_fragments_ ? spv::MemoryModel::Vulkan : spv::MemoryModel::GLSL450});
    Words entry = with_string({spv::ExecutionModel::GLCompute, main}, "main");
    for (const auto& [which, variable] : builtins_) entry.emplace_back(variable);
    module_.add(Section::kHeader, OpEntryPoint, entry);
    module_.add(Section::kHeader, OpExecutionMode, {main, spv::ExecutionMode::LocalSize, kernel_.threads, 1, 1});
    if (target_.controls_halves && kernel_.uses(Op::kPackHalves)) {
      const auto control = [&](spv::Capability capability, spv::ExecutionMode mode) {
        module_.require(capability, "SPV_KHR_float_controls");
        module_.add(Section::kHeader, OpExecutionMode, {main, mode, 16});
      };
      control(spv::Capability::RoundingModeRTE, spv::ExecutionMode::RoundingModeRTE);
      control(spv::Capability::DenormPreserve, spv::ExecutionMode::DenormPreserve);
      control(spv::Capability::SignedZeroInfNanPreserve, spv::ExecutionMode::SignedZeroInfNanPreserve);
    }
    if (target_.preserves_nan) {
      module_.require(spv::Capability::SignedZeroInfNanPreserve, "SPV_KHR_float_controls");
      module_.add(Section::kHeader, OpExecutionMode, {main, spv::ExecutionMode::SignedZeroInfNanPreserve, 32});
      if (std::ranges::count(kernel_.instructions, Type::kF64, &Instruction::type) > 0)
        module_.add(Section::kHeader, OpExecutionMode, {main, spv::ExecutionMode::SignedZeroInfNanPreserve, 64});
    }
  }

  // Integers are all declared unsigned. It is the opcode that says how to read them.
  uint32_t type_of(Type type) {
    switch (type) {
      case Type::kVoid:
        return module_.type(OpTypeVoid, {});
      case Type::kBool:
        return module_.type(OpTypeBool, {});
      case Type::kI32:
      case Type::kU32:
        return module_.type(OpTypeInt, {32, 0});
      case Type::kF32:
        return module_.type(OpTypeFloat, {32});
      case Type::kU32x2:
      case Type::kU32x4:
        return module_.type(OpTypeVector, {type_of(Type::kU32), bytes_of(type) / 4});
      case Type::kI64:
      case Type::kU64:
        require<UnsupportedError>(target_.int64, "the device has no 64-bit integers");
        module_.require(spv::Capability::Int64);
        return module_.type(OpTypeInt, {64, 0});
      case Type::kF64:
        require<UnsupportedError>(target_.float64, "the device has no f64");
        module_.require(spv::Capability::Float64);
        return module_.type(OpTypeFloat, {64});
      case Type::kU8:
        module_.require(spv::Capability::StorageBuffer8BitAccess, "SPV_KHR_8bit_storage");
        return module_.type(OpTypeInt, {8, 0});
      case Type::kU16:
        module_.require(spv::Capability::StorageBuffer16BitAccess);
        return module_.type(OpTypeInt, {16, 0});
      default:
        return fragment_type(type);
    }
  }

  uint32_t fragment_type(Type type) {
    if (!target_.fragment) internal_error("a kernel uses fragments on a device that has none");
    module_.require(spv::Capability::CooperativeMatrixKHR, "SPV_KHR_cooperative_matrix");
    if (target_.fragment_dtype == DType::kBF16) module_.require(spv::Capability::BFloat16CooperativeMatrixKHR);
    const auto declare = [&](uint32_t element, int rows, int columns, spv::CooperativeMatrixUse use) {
      return module_.type(OpTypeCooperativeMatrixKHR,
                          {element, number(spv::Scope::Subgroup), number(rows), number(columns), number(use)});
    };
    const auto [m, n, k] = *target_.fragment;
    if (type == Type::kLeftFragment) return declare(element_type(), m, k, spv::CooperativeMatrixUse::MatrixAKHR);
    if (type == Type::kRightFragment) return declare(element_type(), k, n, spv::CooperativeMatrixUse::MatrixBKHR);
    return declare(sum_type(), m, n, spv::CooperativeMatrixUse::MatrixAccumulatorKHR);
  }

  uint32_t half_type() {
    module_.require(spv::Capability::Float16);
    return module_.type(OpTypeFloat, {16});
  }
  uint32_t bfloat_type() {
    module_.require(spv::Capability::BFloat16TypeKHR, "SPV_KHR_bfloat16");
    return module_.type(OpTypeFloat, {16, spv::FPEncoding::BFloat16KHR});
  }
  // Drivers find a shape of fragments by its types, so here integers say that they are signed.
  uint32_t element_type() {
    if (!has_byte_fragments_) return target_.fragment_dtype == DType::kBF16 ? bfloat_type() : half_type();
    module_.require(spv::Capability::Int8);
    return module_.type(OpTypeInt, {8, 1});
  }
  uint32_t sum_type() { return has_byte_fragments_ ? module_.type(OpTypeInt, {32, 1}) : type_of(Type::kF32); }
  uint32_t pair_of(uint32_t type) { return module_.type(OpTypeVector, {type, 2}); }

  // Float controls govern a conversion, but not the library's packing.
  uint32_t pack_halves(uint32_t floats) {
    const uint32_t word = type_of(Type::kU32);
    if (!target_.controls_halves) return call(word, GLSLstd450PackHalf2x16, {floats});
    return module_.compute(word, OpBitcast, {module_.compute(pair_of(half_type()), OpFConvert, {floats})});
  }

  // One of these takes away a large number exactly, so the driver must not merge it with the next.
  uint32_t fma_halves(const Words& operands) {
    const uint32_t pair = pair_of(half_type());
    Words pairs;
    for (const Word word : operands) pairs.emplace_back(module_.compute(pair, OpBitcast, {word}));
    const uint32_t result = call(pair, GLSLstd450Fma, pairs);
    module_.decorate(result, spv::Decoration::NoContraction);
    return module_.compute(type_of(Type::kU32), OpBitcast, {result});
  }

  uint32_t dot(Dot kind, uint32_t type, const Words& operands) {
    if (kind == Dot::kHalves) {
      module_.require(kHalfDotCapability, "SPV_VALVE_mixed_float_dot_product");
      const auto pair = [&](Word word) { return module_.compute(pair_of(half_type()), OpBitcast, {word}); };
      return module_.compute(type, kHalfDotOp, {pair(operands[0]), pair(operands[1]), operands[2]});
    }
    // The signed operand comes first. Drivers fuse the addition: the form that has it built in would also saturate.
    module_.require(spv::Capability::DotProduct, "SPV_KHR_integer_dot_product");
    module_.require(spv::Capability::DotProductInput4x8BitPacked);
    const uint32_t products =
        module_.compute(type, kind == Dot::kSignedBytes ? OpSDot : OpSUDot,
                        {operands[1], operands[0], spv::PackedVectorFormat::PackedVectorFormat4x8Bit});
    return module_.compute(type, OpIAdd, {products, operands[2]});
  }

  uint32_t compose_fragment(const Instruction& instruction, const Words& operands) {
    const uint32_t type = type_of(instruction.type);
    uint32_t fragment = module_.constant(type, OpUndef, {});
    for (size_t i = 0; i < operands.size(); ++i) {
      Word element = operands[i];
      if (instruction.type != Type::kSumFragment) {
        const uint32_t pair = module_.compute(pair_of(element_type()), OpBitcast, {element});
        element = module_.compute(element_type(), OpCompositeExtract, {pair, instruction.immediate >> i & 1});
      }
      fragment = module_.compute(type, OpCompositeInsert, {element, fragment, i});
    }
    return fragment;
  }

  uint32_t multiply_fragments(uint32_t type, Words operands) {
    using enum spv::CooperativeMatrixOperandsMask;
    if (has_byte_fragments_) {
      operands.emplace_back(MatrixASignedComponentsKHR | MatrixBSignedComponentsKHR | MatrixCSignedComponentsKHR |
                            MatrixResultSignedComponentsKHR);
    }
    return module_.compute(type, OpCooperativeMatrixMulAddKHR, std::move(operands));
  }

  uint32_t pointer_to(spv::StorageClass storage, uint32_t type) { return module_.type(OpTypePointer, {storage, type}); }
  uint32_t number(Word word) { return constant(Type::kU32, word.value); }

  uint32_t constant(Type type, uint64_t bits) {
    if (type == Type::kBool) return module_.constant(type_of(type), bits != 0 ? OpConstantTrue : OpConstantFalse, {});
    if (is_fragment(type)) {
      const uint32_t element = type == Type::kSumFragment ? sum_type() : element_type();
      return module_.constant(type_of(type), OpConstantComposite, {module_.constant(element, OpConstant, {bits})});
    }
    return module_.constant(type_of(type), OpConstant, is_64_bit(type) ? Words{bits, bits >> 32} : Words{bits});
  }

  uint32_t variable(spv::StorageClass storage, uint32_t type) {
    const uint32_t id = module_.new_id();
    module_.add(storage == spv::StorageClass::Function ? Section::kLocals : Section::kGlobals, OpVariable,
                {pointer_to(storage, type), id, storage});
    return id;
  }

  uint32_t declare_shared(const ArrayDeclaration& array) {
    return variable(spv::StorageClass::Workgroup,
                    module_.type(OpTypeArray, {type_of(array.element), number(array.length)}));
  }

  uint32_t declare_buffer(const ArrayDeclaration& array) {
    const uint32_t elements = module_.type(OpTypeRuntimeArray, {type_of(array.element)});
    const uint32_t block = module_.type(OpTypeStruct, {elements});
    if (decorated_blocks_.insert(block).second) {
      module_.decorate(elements, spv::Decoration::ArrayStride, {bytes_of(array.element)});
      module_.decorate(block, spv::Decoration::Block);
      module_.add(Section::kDecorations, OpMemberDecorate, {block, 0, spv::Decoration::Offset, 0});
    }
    const uint32_t id = variable(spv::StorageClass::StorageBuffer, block);
    module_.decorate(id, spv::Decoration::DescriptorSet, {0});
    module_.decorate(id, spv::Decoration::Binding, {array.binding.value_or(0)});
    module_.decorate(id, spv::Decoration::Restrict);  // a step never reads what it writes
    if (!array.is_written) module_.decorate(id, spv::Decoration::NonWritable);
    return id;
  }

  uint32_t builtin(spv::BuiltIn which, uint32_t type) {
    const auto [entry, is_new] = builtins_.try_emplace(which);
    if (is_new)
      module_.decorate(entry->second = variable(spv::StorageClass::Input, type), spv::Decoration::BuiltIn, {which});
    return module_.compute(type, OpLoad, {entry->second});
  }

  // Vulkan does not say how subgroups lie in a workgroup, so a kernel that uses them counts its threads by them.
  uint32_t thread_index() {
    const uint32_t u32 = type_of(Type::kU32);
    if (!uses_subgroups_) return builtin(spv::BuiltIn::LocalInvocationIndex, u32);
    module_.require(spv::Capability::GroupNonUniform);
    const uint32_t first =
        module_.compute(u32, OpIMul, {builtin(spv::BuiltIn::SubgroupId, u32), number(target_.subgroup_size)});
    return module_.compute(u32, OpIAdd, {first, builtin(spv::BuiltIn::SubgroupLocalInvocationId, u32)});
  }

  void code(spv::Op op, const Words& operands) { module_.add(Section::kCode, op, operands); }

  void continue_at(uint32_t label) {
    code(OpBranch, {label});
    code(OpLabel, {label});
  }

  void enter_if(uint32_t condition, uint32_t merge) {
    const uint32_t body = module_.new_id();
    code(OpBranchConditional, {condition, body, merge});
    code(OpLabel, {body});
  }

  uint32_t open_loop(const Words& bounds, Unrolling unrolling) {
    const uint32_t u32 = type_of(Type::kU32);
    const Block loop{module_.new_id(), module_.new_id(), module_.new_id(), variable(spv::StorageClass::Function, u32),
                     bounds[2].value};
    blocks_.push_back(loop);
    code(OpStore, {loop.counter, bounds[0]});
    continue_at(loop.header);
    const uint32_t counter = module_.compute(u32, OpLoad, {loop.counter});
    const uint32_t goes_on = module_.compute(type_of(Type::kBool), OpULessThan, {counter, bounds[1]});
    code(OpLoopMerge,
         {loop.merge, loop.latch,
          unrolling == Unrolling::kNone ? spv::LoopControlMask::DontUnroll : spv::LoopControlMask::MaskNone});
    enter_if(goes_on, loop.merge);
    return counter;
  }

  void close_block() {
    const Block block = blocks_.back();
    blocks_.pop_back();
    if (block.header != 0) {
      const uint32_t u32 = type_of(Type::kU32);
      continue_at(block.latch);
      code(OpStore,
           {block.counter, module_.compute(u32, OpIAdd, {module_.compute(u32, OpLoad, {block.counter}), block.step})});
    }
    code(OpBranch, {block.header != 0 ? block.header : block.merge});
    code(OpLabel, {block.merge});
  }

  uint32_t access_memory(const Instruction& instruction, const Words& operands) {
    const ArrayDeclaration& array = kernel_.arrays[instruction.immediate];
    const uint32_t element = type_of(array.element);
    const uint32_t base = arrays_[instruction.immediate];
    const uint32_t pointer = array.binding ? module_.compute(pointer_to(spv::StorageClass::StorageBuffer, element),
                                                             OpAccessChain, {base, number(0), operands[0]})
                                           : module_.compute(pointer_to(spv::StorageClass::Workgroup, element),
                                                             OpAccessChain, {base, operands[0]});
    // Under the Vulkan memory model, a barrier orders only accesses that say that they are shared.
    const auto shared = [&](Words words, spv::MemoryAccessMask direction) {
      if (array.binding || !uses_fragments_) return words;
      words.insert(words.end(), {direction | spv::MemoryAccessMask::NonPrivatePointer, number(spv::Scope::Workgroup)});
      return words;
    };
    const auto reading = [&](Words words) {
      return shared(std::move(words), spv::MemoryAccessMask::MakePointerVisible);
    };
    const auto writing = [&](Words words) {
      return shared(std::move(words), spv::MemoryAccessMask::MakePointerAvailable);
    };
    const bool is_narrow = bytes_of(array.element) < 4;
    switch (instruction.op) {
      case Op::kLoad: {
        const uint32_t loaded = module_.compute(element, OpLoad, reading({pointer}));
        return is_narrow ? module_.compute(type_of(Type::kU32), OpUConvert, {loaded}) : loaded;
      }
      case Op::kStore:
        code(OpStore,
             writing({pointer, is_narrow ? module_.compute(element, OpUConvert, {operands[1]}) : operands[1]}));
        return 0;
      case Op::kLoadFragment:
        return module_.compute(type_of(instruction.type), OpCooperativeMatrixLoadKHR,
                               reading({pointer, operands[2], operands[1]}));
      case Op::kStoreFragment:
        code(OpCooperativeMatrixStoreKHR,
             writing({pointer, operands[2], number(spv::CooperativeMatrixLayout::RowMajorKHR), operands[1]}));
        return 0;
      default:
        return module_.compute(
            element, instruction.op == Op::kAtomicAnd ? OpAtomicAnd : OpAtomicOr,
            {pointer, number(uses_fragments_ ? spv::Scope::QueueFamily : spv::Scope::Device), number(0), operands[1]});
    }
  }

  uint32_t convert(Word value, Type from, Type to) {
    if (type_of(from) == type_of(to)) return value.value;
    spv::Op op = is_signed(from) ? OpSConvert : OpUConvert;
    if (is_float(from)) op = is_signed(to) ? OpConvertFToS : OpConvertFToU;
    if (is_float(to)) op = is_signed(from) ? OpConvertSToF : OpConvertUToF;
    return module_.compute(type_of(to), is_float(from) && is_float(to) ? OpFConvert : op, {value});
  }

  uint32_t call(uint32_t type, GLSLstd450 function, Words operands) {
    operands.insert(operands.begin(), {library_, function});
    return module_.compute(type, OpExtInst, std::move(operands));
  }

  uint32_t arithmetic(const Instruction& instruction, const Words& operands, Type operand_type) {
    const uint32_t type = type_of(instruction.type);
    if (instruction.op == Op::kEqual && is_float(operand_type) &&
        operands[0] == operands[1]) {  // must not be folded to true
      return module_.compute(type, OpLogicalNot, {module_.compute(type, OpIsNan, {operands[0]})});
    }
    if (const auto* core = std::ranges::find(kCoreSpellings, instruction.op, &Spelling<spv::Op>::op);
        core != kCoreSpellings.end()) {
      const spv::Op op = core->choose(operand_type);
      ensure(op != OpNop, "a kernel applies an operation to a type that it does not take");
      const uint32_t id = module_.compute(type, op, operands);
      // Vulkan lets a driver rearrange whatever is not decorated.
      const bool is_relaxed = target_.relaxes_sums && instruction.is_relaxed();
      if ((op == OpFAdd || op == OpFSub || op == OpFMul) && !is_relaxed)
        module_.decorate(id, spv::Decoration::NoContraction);
      return id;
    }
    const auto* library = std::ranges::find(kLibrarySpellings, instruction.op, &Spelling<GLSLstd450>::op);
    ensure(library != kLibrarySpellings.end() && library->choose(operand_type) != GLSLstd450Bad,
           "an operation has no spelling");
    return call(type, library->choose(operand_type), operands);
  }

  uint32_t emit(const Instruction& instruction) {
    Words operands;
    for (const ValueId operand : instruction.operands) operands.emplace_back(ids_[operand]);
    const Type operand_type = operands.empty() ? Type::kVoid : kernel_.instructions[instruction.operands[0]].type;
    const uint32_t type = type_of(instruction.type);
    const auto vector_of = [&](Type element, int count) {
      return module_.type(OpTypeVector, {type_of(element), count});
    };
    const auto component = [&](Word vector) {
      return module_.compute(type, OpCompositeExtract, {vector, instruction.immediate});
    };
    switch (instruction.op) {
      case Op::kConstant:
        return constant(instruction.type, instruction.immediate);
      case Op::kThread:
        return thread_index();
      case Op::kWorkgroup:
        return component(builtin(spv::BuiltIn::WorkgroupId, vector_of(Type::kU32, 3)));
      case Op::kConvert:
        return convert(operands[0], operand_type, instruction.type);
      case Op::kBitcast:
        return type == type_of(operand_type) ? operands[0].value : module_.compute(type, OpBitcast, operands);
      case Op::kCompose:
        return is_fragment(instruction.type) ? compose_fragment(instruction, operands)
                                             : module_.compute(type, OpCompositeConstruct, operands);
      case Op::kExtract:
        if (!is_fragment(operand_type) || operand_type == Type::kSumFragment) return component(operands[0]);
        return module_.compute(
            type, OpFConvert,
            {module_.compute(element_type(), OpCompositeExtract, {operands[0], instruction.immediate})});
      case Op::kMultiplyFragments:
        return multiply_fragments(type, operands);
      case Op::kFragmentLength:
        return module_.compute(type, OpCooperativeMatrixLengthKHR, {type_of(operand_type)});
      case Op::kUnpackHalf:
        return component(call(vector_of(Type::kF32, 2), GLSLstd450UnpackHalf2x16, operands));
      case Op::kFmaHalves:
        return fma_halves(operands);
      case Op::kPackHalves:
        return pack_halves(module_.compute(vector_of(Type::kF32, 2), OpCompositeConstruct, operands));
      case Op::kDot:
        return dot(static_cast<Dot>(instruction.immediate), type, operands);
      case Op::kVariable:
        return variable(spv::StorageClass::Function, type);
      case Op::kRead:
        return module_.compute(type, OpLoad, operands);
      case Op::kWrite:
        code(OpStore, operands);
        return 0;
      case Op::kLoad:
      case Op::kStore:
      case Op::kAtomicAnd:
      case Op::kAtomicOr:
      case Op::kLoadFragment:
      case Op::kStoreFragment:
        return access_memory(instruction, operands);
      case Op::kShuffleXor:
        module_.require(spv::Capability::GroupNonUniformShuffle);
        return module_.compute(type, OpGroupNonUniformShuffleXor,
                               {number(spv::Scope::Subgroup), operands[0], operands[1]});
      case Op::kBarrier:
        code(OpControlBarrier,
             {number(spv::Scope::Workgroup), number(spv::Scope::Workgroup),
              number(spv::MemorySemanticsMask::AcquireRelease | spv::MemorySemanticsMask::WorkgroupMemory)});
        return 0;
      case Op::kIf:
        blocks_.push_back({.merge = module_.new_id()});
        code(OpSelectionMerge, {blocks_.back().merge, spv::SelectionControlMask::MaskNone});
        enter_if(operands[0].value, blocks_.back().merge);
        return 0;
      case Op::kLoop:
        return open_loop(operands, static_cast<Unrolling>(instruction.immediate));
      case Op::kBreakIf:
        ensure(!blocks_.empty() && blocks_.back().header != 0, "a kernel breaks out of what is not a loop");
        enter_if(module_.compute(type_of(Type::kBool), OpLogicalNot, operands), blocks_.back().merge);
        return 0;
      case Op::kEndIf:
      case Op::kEndLoop:
        close_block();
        return 0;
      default:
        return arithmetic(instruction, operands, operand_type);
    }
  }

  const KernelIr& kernel_;
  const Target& target_;
  const bool uses_subgroups_ = kernel_.uses_subgroups();
  const bool uses_fragments_ = kernel_.uses_fragments();
  const bool has_byte_fragments_ = target_.fragment_dtype == DType::kI8;
  SpirvModule module_;
  const uint32_t library_ = module_.new_id();
  std::vector<uint32_t> ids_;     // by instruction
  std::vector<uint32_t> arrays_;  // by declaration
  std::set<uint32_t> decorated_blocks_;
  std::map<spv::BuiltIn, uint32_t> builtins_;
  std::vector<Block> blocks_;
};

}  // namespace

std::vector<uint32_t> emit_spirv(const KernelIr& kernel, const Target& target) { return Emitter(kernel, target).run(); }

}  // namespace pumice::gpu
