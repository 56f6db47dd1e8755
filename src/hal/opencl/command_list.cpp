// Commands with their arguments set once. OpenCL 1.2 records nothing, so each submit enqueues them anew.
#include "hal/opencl/command_list.hpp"

#include <algorithm>
#include <array>

#include "base/check.hpp"
#include "hal/opencl/program.hpp"

namespace pumice::hal::opencl {

CommandList::CommandList(std::shared_ptr<Context> context, std::vector<Command> commands)
    : context_(std::move(context)), commands_(std::move(commands)) {
  for (const Command& command : commands_) {
    if (const auto* dispatch = std::get_if<Dispatch>(&command)) {
      const Program& program = Program::of(*dispatch, *context_);
      kernels_.push_back(program.bind(*dispatch));
      for (size_t i = 0; i < dispatch->bindings.size(); ++i) {
        used_.add(dispatch->bindings[i], *context_);  // even if it is only written, since that may be in part
        if (program.writes(i)) written_.add(dispatch->bindings[i], *context_);
      }
    } else if (const auto* copy = std::get_if<Copy>(&command)) {
      ensure(copy->from.size <= copy->to.size, "a copy is longer than its destination");
      used_.add(copy->from, *context_);
      written_.add({copy->to.buffer, copy->to.offset, copy->from.size}, *context_);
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
void CommandList::enqueue(cl_command_queue queue, std::vector<Owned<cl_event>>* launches) const {
  auto kernel = kernels_.begin();
  for (const Command& command : commands_) {
    if (const auto* dispatch = std::get_if<Dispatch>(&command)) {
      Owned<cl_event> launch = enqueue(queue, *dispatch, (kernel++)->get(), launches != nullptr);
      if (launches != nullptr) launches->push_back(std::move(launch));
    } else if (const auto* copy = std::get_if<Copy>(&command)) {
      enqueue(queue, *copy);
    }
  }
}

Owned<cl_event> CommandList::enqueue(cl_command_queue queue, const Dispatch& dispatch, cl_kernel kernel,
                                     bool is_timed) const {
  if (std::ranges::min(dispatch.groups) == 0) return nullptr;  // an error in OpenCL 1.2
  const std::array<size_t, 3> group = {Program::of(dispatch, *context_).threads(), 1, 1};
  const std::array<size_t, 3> threads = {dispatch.groups[0] * group[0], dispatch.groups[1], dispatch.groups[2]};
  cl_event event = nullptr;
  context_->check(context_->api().enqueue_kernel(queue, kernel, group.size(), nullptr, threads.data(), group.data(), 0,
                                                 nullptr, is_timed ? &event : nullptr),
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
