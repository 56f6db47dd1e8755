// Commands with their arguments set. OpenCL 1.2 records nothing, so each submit enqueues them anew.
#include "hal/opencl/command_list.hpp"

#include <algorithm>
#include <array>

#include "base/check.hpp"
#include "hal/opencl/program.hpp"

namespace pumice::hal::opencl {

CommandList::CommandList(std::shared_ptr<Context> context, std::vector<Command> commands)
    : context_(std::move(context)), commands_(std::move(commands)), table_(commands_) {
  for (const Command& command : commands_) {
    if (const auto* dispatch = std::get_if<Dispatch>(&command))
      kernels_.push_back(Program::of(*dispatch, *context_).create_kernel());
  }
  if (!table_.names_slots()) bind({});
}

// A launch takes its arguments as it is enqueued, so they may change while earlier launches are pending.
void CommandList::bind(BindingTable table) {
  if (is_bound_ && table_.matches(table)) return;
  const bool was_bound = std::exchange(is_bound_, false);  // so that a failure halfway leaves nothing to trust
  const std::vector<bool> changed = table_.update(table);
  auto kernel = kernels_.begin();
  for (const Command& command : commands_) {
    const auto* dispatch = std::get_if<Dispatch>(&command);
    if (dispatch == nullptr) continue;
    if (!was_bound || names_any(command, changed))
      Program::of(*dispatch, *context_).set_arguments(kernel->get(), resolve(*dispatch, table));
    ++kernel;
  }
  find_shadows(table);
  is_bound_ = true;
}

void CommandList::find_shadows(BindingTable table) {
  used_ = written_ = {};
  for (const Command& command : commands_) {
    if (const auto* dispatch = std::get_if<Dispatch>(&command)) {
      for (size_t i = 0; i < dispatch->bindings.size(); ++i) {
        const BufferRange& binding = dispatch->bindings[i];
        if ((binding.slot ? table[*binding.slot] : binding).mapped() == nullptr) continue;
        const BufferRange range = resolve(binding, table);
        used_.add(range, *context_);  // even if it is only written, since that may be in part
        if (Program::of(*dispatch, *context_).writes(i)) written_.add(range, *context_);
      }
    } else if (const auto* copy = std::get_if<Copy>(&command)) {
      const auto [from, to] = resolve(*copy, table);
      ensure(from.size <= to.size, "a copy is longer than its destination");
      if (from.size == 0) continue;
      used_.add(from, *context_);
      written_.add({to.buffer, to.offset, from.size}, *context_);
    }
  }
}

CommandList& CommandList::of(hal::CommandList* list, const Context& context) {
  auto* own = dynamic_cast<CommandList*>(list);
  if (own == nullptr || own->context_.get() != &context) {
    internal_error("a command list is submitted to a device other than its own");
  }
  return *own;
}

// The queue runs its commands one after the other, so barriers drop out.
void CommandList::enqueue(cl_command_queue queue, BindingTable table, std::vector<Owned<cl_event>>* launches) const {
  auto kernel = kernels_.begin();
  for (const Command& command : commands_) {
    if (const auto* dispatch = std::get_if<Dispatch>(&command)) {
      Owned<cl_event> launch = enqueue(queue, *dispatch, (kernel++)->get(), launches != nullptr);
      if (launches != nullptr) launches->push_back(std::move(launch));
    } else if (const auto* copy = std::get_if<Copy>(&command)) {
      enqueue(queue, resolve(*copy, table));
    }
  }
}

Owned<cl_event> CommandList::enqueue(cl_command_queue queue, const Dispatch& dispatch, cl_kernel kernel,
                                     bool is_timed) const {
  if (std::ranges::min(dispatch.workgroups) == 0) return nullptr;  // an error in OpenCL 1.2
  const std::array<size_t, 3> workgroup = {Program::of(dispatch, *context_).threads(), 1, 1};
  const std::array<size_t, 3> threads = {dispatch.workgroups[0] * workgroup[0], dispatch.workgroups[1],
                                         dispatch.workgroups[2]};
  // The offset counts workgroups, and not threads: OpenCL leaves it out of a workgroup's id, and kernels add it.
  const auto [x, y, z] = dispatch.first_workgroup;
  const std::array<size_t, 3> offset = {x, y, z};
  const size_t* first = dispatch.first_workgroup == Grid{} ? nullptr : offset.data();
  cl_event event = nullptr;
  context_->check(context_->api().enqueue_kernel(queue, kernel, workgroup.size(), first, threads.data(),
                                                 workgroup.data(), 0, nullptr, is_timed ? &event : nullptr),
                  "launch a kernel");
  return {event, {context_->api().release_event}};
}

void CommandList::enqueue(cl_command_queue queue, const Copy& copy) const {
  if (copy.from.size == 0) return;  // an error too
  const auto handle = [&](const BufferRange& range) { return Buffer::of(range, *context_).block().handle(); };
  context_->check(context_->api().enqueue_copy(queue, handle(copy.from), handle(copy.to), copy.from.offset,
                                               copy.to.offset, copy.from.size, 0, nullptr, nullptr),
                  "copy a buffer");
}

}  // namespace pumice::hal::opencl
