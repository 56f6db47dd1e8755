// Runs a program's operations on one block.
#include <atomic>
#include <cstring>

#include "cpu/body/program.hpp"

namespace pumice::cpu {

class Program::Interpreter {
 public:
  Interpreter(const Program& program, const Block& block, Bindings bindings, std::byte* workspace)
      : program_(program),
        block_(block),
        bindings_(bindings),
        workspace_(workspace),
        found_(program.whereabouts_.in(workspace)) {}

  void run(const Operation& operation, const Operand& anchored) {
    using enum Operation::Kind;
    // clang-format off
    switch (operation.kind) {
      case kConstant: found_[operation.result] = {.data = &operation.constant, .is_splat = true}; return;
      case kAnchored: found_[operation.result] = anchored; return;
      case kPosition: return result_of(operation).dtype == DType::kI32 ? count<int32_t>(operation) : count<int64_t>(operation);
      case kLoad: return load(operation);
      case kResolve: return resolve(operation);
      case kLookup: return look_up(operation);
      case kApply: return apply(operation);
      case kReduce: return reduce(operation);
      case kBroadcast: return broadcast(operation);
      case kStore: return store(operation);
      case kScatter: return scatter(operation);
    }
    // clang-format on
  }

 private:
  /// Memory for a value's part of the block.
  struct BlockMemory {
    std::byte* data = nullptr;
    int64_t stride = 0;
  };

  const Value& result_of(const Operation& operation) const { return program_.values_[operation.result]; }

  /// The block, cut to one index on each axis that makes no difference.
  Block part_for(Variation variation) const {
    return {variation.by_line ? block_.lines : Range{0, 1}, variation.by_column ? block_.columns : Range{0, 1}};
  }

  BlockMemory buffer_of(const Operation& operation) const {
    const Value& value = result_of(operation);
    return {program_.buffers_[value.buffer].place.in(workspace_), part_for(value.variation).columns.count};
  }

  void note(const Operation& operation, BlockMemory memory) {
    const Variation variation = result_of(operation).variation;
    found_[operation.result] = {memory.data, variation.by_line ? memory.stride : 0, !variation.by_column};
  }

  std::byte* origin_of(const Operation& operation) const {
    return bindings_[operation.view->binding] + operation.view->offset * result_of(operation).element_bytes;
  }

  /// The operation's view of the block, if loops can use it where it lies.
  std::optional<BlockMemory> in_place(const Operation& operation) const {
    const AxisMap &outer = operation.view->axes[0], &inner = operation.view->axes[1];
    const auto [lines, columns] = part_for(result_of(operation).variation);
    const bool is_contiguous = columns.count > 1 ? inner.stride() == 1 : lines.count == 1 || outer.stride() == 1;
    if (!is_contiguous || outer.first_run(lines).count < lines.count ||
        inner.first_run(columns).count < columns.count) {
      return std::nullopt;
    }
    const int64_t offset = outer.offset(lines.begin) + inner.offset(columns.begin);
    return BlockMemory{origin_of(operation) + offset * result_of(operation).element_bytes, outer.stride()};
  }

  static Strided<const void> strided(const Operand& operand) {
    return {operand.data, operand.stride, operand.is_splat ? 0 : 1};
  }

  /// Calls `visit(line, columns, offset)` for each stretch of a line that the view strides through.
  template <typename Visit>
  void for_each_stretch(const Operation& operation, const Visit& visit) const {
    const AxisMap& outer = operation.view->axes[0];
    const auto visit_lines = [&](const Block& part, int64_t offset) {
      for (int64_t line = 0; line < part.lines.count; ++line) {
        visit(part.lines.begin + line, part.columns, offset + line * outer.stride());
      }
    };
    for_each_strided_part(outer, operation.view->axes[1], part_for(result_of(operation).variation), visit_lines);
  }

  template <typename Integer>
  void count(const Operation& operation) {
    const BlockMemory memory = buffer_of(operation);
    const int64_t first = operation.view->offset, step = operation.view->axes[1].stride();
    for_each_stretch(operation, [&](int64_t line, Range columns, int64_t offset) {
      auto* out = reinterpret_cast<Integer*>(memory.data) + line * memory.stride + columns.begin;
      int64_t position = first + offset;
#pragma GCC unroll 4
      for (int64_t column = 0; column < columns.count; ++column, position += step)
        out[column] = static_cast<Integer>(position);
    });
    note(operation, memory);
  }

  void load(const Operation& operation) {
    if (const std::optional<BlockMemory> memory = in_place(operation)) return note(operation, *memory);
    const Value& value = result_of(operation);
    const BlockMemory memory = buffer_of(operation);
    gather_block(program_.simd_, value.element_bytes, origin_of(operation), operation.view->axes[0],
                 operation.view->axes[1], part_for(value.variation), memory.data, memory.stride);
    note(operation, memory);
  }

  void resolve(const Operation& operation) {
    const BlockMemory memory = buffer_of(operation);
    const Operation::Table table = operation.table;
    const Block part = part_for(result_of(operation).variation);
    const int64_t wrap = table.fault_binding ? table.extent : 0, width = part.columns.count;
    bool is_outside = false;
    for (int64_t line = 0; line < part.lines.count; ++line) {
      const auto* indices = found_[operation.operands[0]].line<int64_t>(line);
      auto* offsets = reinterpret_cast<int64_t*>(memory.data) + line * memory.stride;
      for (int64_t column = 0; column < width; ++column) {
        const int64_t index = indices[column] + (indices[column] < 0 ? wrap : 0);
        const int64_t clamped = std::min(std::max<int64_t>(index, 0), table.extent - 1);
        is_outside |= clamped != index;
        offsets[column] = clamped * table.stride;
      }
    }
    if (is_outside || table.extent == 0) raise_fault(table);
    note(operation, memory);
  }

  void raise_fault(const Operation::Table& table) const {
    if (!table.fault_binding) return;
    std::atomic_ref(*reinterpret_cast<int32_t*>(bindings_[*table.fault_binding])).store(1, std::memory_order_relaxed);
  }

  template <int64_t Bytes>
  void look_up_elements(const Operation& operation, BlockMemory memory) {
    const Operand& entries = found_[operation.operands[0]];
    for_each_stretch(operation, [&](int64_t line, Range columns, int64_t offset) {
      const int64_t step = operation.view->axes[1].stride();
      const std::byte* table = origin_of(operation) + offset * Bytes;
      const auto* entry = entries.line<int64_t>(line);
      std::byte* out = memory.data + (line * memory.stride + columns.begin) * Bytes;
      if (entries.is_splat && step == 1) {
        std::memcpy(out, table + *entry * Bytes, columns.count * Bytes);
        return;
      }
      if (entries.is_splat)
        return copy_block(program_.simd_, Bytes, 1, columns.count, {table + *entry * Bytes, 0, step}, {out});
#pragma GCC unroll 4
      for (int64_t column = 0; column < columns.count; ++column) {
        std::memcpy(out + column * Bytes, table + (column * step + entry[columns.begin + column]) * Bytes, Bytes);
      }
    });
  }

  void look_up(const Operation& operation) {
    const BlockMemory memory = buffer_of(operation);
    const int64_t bytes = result_of(operation).element_bytes;
    if (bytes == 1) look_up_elements<1>(operation, memory);
    if (bytes == 2) look_up_elements<2>(operation, memory);
    if (bytes == 4) look_up_elements<4>(operation, memory);
    if (bytes == 8) look_up_elements<8>(operation, memory);
    note(operation, memory);
  }

  /// Makes one long line of a call's lines, where each carries on from the last.
  static void join_lines(LoopCall& call) {
    if (call.lines == 1 || call.out_stride != call.width) return;
    for (const Operand& operand : call.in) {
      const bool is_constant = operand.stride == 0 && (operand.is_splat || call.width == 1);
      const bool carries_on = operand.stride == call.width && (!operand.is_splat || call.width == 1);
      if (!is_constant && !carries_on) return;
    }
    for (Operand& operand : call.in) operand.is_splat = operand.stride == 0;
    call.width *= std::exchange(call.lines, 1);
  }

  void apply(const Operation& operation) {
    const std::optional<BlockMemory> destination = operation.view ? in_place(operation) : std::nullopt;
    const BlockMemory memory = destination ? *destination : buffer_of(operation);
    const auto [lines, columns] = part_for(result_of(operation).variation);
    const auto operand = [&](size_t index) {
      return found_[operation.operands[index < operation.operands.size() ? index : 0]];
    };
    LoopCall call = {lines.count, columns.count, {operand(0), operand(1), operand(2)}, memory.data, memory.stride};
    join_lines(call);
    operation.loop(call);
    note(operation, memory);
  }

  void reduce(const Operation& operation) {
    const BlockMemory memory = buffer_of(operation);
    operation.loop(
        {block_.lines.count, block_.columns.count, {found_[operation.operands[0]]}, memory.data, memory.stride});
    note(operation, memory);
  }

  void broadcast(const Operation& operation) {
    const Value& value = result_of(operation);
    const BlockMemory memory = buffer_of(operation);
    const auto [lines, columns] = part_for(value.variation);
    copy_block(program_.simd_, value.element_bytes, lines.count, columns.count, strided(found_[operation.operands[0]]),
               {memory.data, memory.stride});
    note(operation, memory);
  }

  void store(const Operation& operation) {
    const AxisMap &outer = operation.view->axes[0], &inner = operation.view->axes[1];
    const int64_t bytes = result_of(operation).element_bytes;
    const Strided<const void> from = strided(found_[operation.result]);
    std::byte* origin = origin_of(operation);
    for_each_strided_part(
        outer, inner, part_for({!outer.is_uniform(), !inner.is_uniform()}), [&](const Block& part, int64_t offset) {
          const auto* source = static_cast<const std::byte*>(from.data) +
                               (part.lines.begin * from.stride + part.columns.begin * from.step) * bytes;
          if (source == origin + offset * bytes) return;  // it was computed there
          copy_block(program_.simd_, bytes, part.lines.count, part.columns.count, {source, from.stride, from.step},
                     {origin + offset * bytes, outer.stride(), inner.stride()});
        });
  }

  void scatter(const Operation& operation) {
    const AxisMap &outer = operation.view->axes[0], &inner = operation.view->axes[1];
    const Operation::Table& table = operation.table;
    const int64_t bytes = result_of(operation).element_bytes;
    const Strided<const void> from = strided(found_[operation.result]);
    const Operand& indices = found_[operation.operands[1]];
    const auto write_run = [&](int64_t line, Range columns, int64_t offset) {
      const int64_t given = indices.line<int32_t>(line)[indices.is_splat ? 0 : columns.begin];
      const int64_t index = given < 0 ? given + table.extent : given;
      if (index < 0 || index >= table.extent) {
        if (given != op::Scatter::kNowhere) raise_fault(table);
        return;
      }
      const auto* source =
          static_cast<const std::byte*>(from.data) + (line * from.stride + columns.begin * from.step) * bytes;
      std::byte* to = origin_of(operation) + (offset + index * table.stride) * bytes;
      if (columns.count == 1) {
        std::memcpy(to, source, bytes);
      } else {
        copy_block(program_.simd_, bytes, 1, columns.count, {source, 0, from.step}, {to, 0, inner.stride()});
      }
    };
    const Variation variation =
        program_.values_[operation.operands[1]].variation | Variation{!outer.is_uniform(), !inner.is_uniform()};
    for_each_strided_part(outer, inner, part_for(variation), [&](const Block& part, int64_t offset) {
      const int64_t run = indices.is_splat ? part.columns.count : 1;
      for (int64_t line = 0; line < part.lines.count; ++line) {
        for (int64_t column = 0; column < part.columns.count; column += run) {
          write_run(part.lines.begin + line, {part.columns.begin + column, run},
                    offset + line * outer.stride() + column * inner.stride());
        }
      }
    });
  }

  const Program& program_;
  const Block block_;
  Bindings bindings_;
  std::byte* workspace_;
  Operand* found_;  // where each value is
};

void Program::run(const Phase& phase, const Block& block, Bindings bindings, std::byte* workspace,
                  const Operand& anchored) const {
  Interpreter interpreter(*this, block, bindings, workspace);
  for (const Operation& operation : phase.operations) interpreter.run(operation, anchored);
}

}  // namespace pumice::cpu
