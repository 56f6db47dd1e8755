// Running a step on the CPU because its GPU cannot.
#include "execute/cpu_fallback.hpp"

#include <array>
#include <map>

namespace pumice::execute {

// What the step writes is copied in too, since it may write only a part of that.
void run_on_cpu(hal::Device& device, const plan::Step& step, const compile::BuiltKernel& kernel,
                const std::function<hal::BufferRange(plan::TensorId)>& find) {
  const Device host = get_device("cpu");
  hal::Device& cpu = *hal_of(host);
  std::map<plan::TensorId, hal::BufferRange> copies;
  std::vector<hal::Command> commands;
  for (const compile::BuiltLaunch& launch : kernel.launches) {
    hal::Dispatch dispatch{launch.program, {}, launch.workgroups};
    for (const plan::TensorId tensor : launch.bindings) {
      hal::BufferRange& copy = copies[tensor];
      if (!copy.buffer) {
        const uint64_t size = tensor == plan::kScratch ? kernel.scratch_bytes : find(tensor).size;
        copy = {cpu.allocate(size, hal::Memory::kDevice), 0, size};
        if (tensor != plan::kScratch) device.read(find(tensor), {copy.mapped(), size});
      }
      dispatch.bindings.push_back(copy);
    }
    commands.insert(commands.end(), {std::move(dispatch), hal::Barrier{}});
  }
  cpu.submit(std::array{cpu.record(std::move(commands))})->wait();
  for (const plan::TensorId tensor : step.writes()) {
    if (const auto copy = copies.find(tensor); copy != copies.end())
      device.write(find(tensor), {copy->second.mapped(), copy->second.size});
  }
}

}  // namespace pumice::execute
