// The parts of a wide concatenation. Only a GPU's plan has these, and the CPU runs those that the GPU cannot.
#include "cpu/body/sweep.hpp"
#include "cpu/standalone.hpp"

namespace pumice::cpu {
namespace {

class Concat final : public Routine {
 public:
  Concat(const plan::Step& step, Specializer& specializer) {
    const auto& [tensor, whole] = step.standalone->result;
    Size start = whole.offset;
    for (const plan::Access& part : step.standalone->operands) {
      const Size width = part.layout.extent(1);
      const plan::Access place{tensor, plan::Layout::strided({step.rows, width}, {whole.stride(0), 1}, start)};
      const plan::Instruction load{plan::body::Load{part}, specializer.tensor(part.tensor).dtype};
      if (specializer.value(width) > 0)
        copies_.push_back(make_sweep({step.name, step.rows, width, std::nullopt, {load}, {{0, place}}}, specializer));
      start = start + width;
    }
  }

  void run(Bindings bindings, ThreadPool& threads) const override {
    for (const std::unique_ptr<Routine>& copy : copies_) copy->run(bindings, threads);
  }

 private:
  std::vector<std::unique_ptr<Routine>> copies_;
};

}  // namespace

std::unique_ptr<Routine> make_concat(const plan::Step& step, Specializer& specializer) {
  return std::make_unique<Concat>(step, specializer);
}

}  // namespace pumice::cpu
