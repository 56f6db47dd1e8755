// The weights of one model on its device, which all its compilations share by content.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "base/hash_map.hpp"
#include "compile/content_hash.hpp"
#include "hal/hal.hpp"
#include "plan/backend.hpp"

namespace pumice::compile {

/// Moves the contents out of the plan's weights. The result has, by tensor, those that steps read.
std::map<plan::TensorId, plan::Tensor> take_weights(plan::Plan& plan);

/// Safe to use from several threads.
class WeightStore {
 public:
  explicit WeightStore(hal::Device& device) : device_(device) {}

  /// Packs and uploads the weights that are not on the device yet, and puts each one's place in `places`.
  void upload(const std::map<plan::TensorId, plan::Tensor>& weights, std::span<hal::BufferRange> places);

  uint64_t bytes() const;

 private:
  class Batch;
  struct Place {
    std::weak_ptr<hal::Buffer> buffer;
    uint64_t offset = 0;
    uint64_t size = 0;
  };
  struct Packed {
    std::weak_ptr<const void> source;
    Place place;
  };

  /// Of a weight whose origin is known. Its buffer is null if it has not been packed before.
  hal::BufferRange find(const plan::Origin& origin) const;
  hal::BufferRange add(const plan::Tensor& weight, Batch& batch);

  /// The place of these contents. If they are new, `add` gives it.
  hal::BufferRange share(ContentHash contents, const std::function<hal::BufferRange()>& add);
  hal::BufferRange fill_in_place(const plan::Tensor& weight);
  hal::BufferRange pack_and_copy(const plan::Tensor& weight, Batch& batch);
  hal::BufferRange copy(const Literal& literal, uint64_t size, Batch& batch);

  hal::Device& device_;
  mutable std::mutex mutex_;
  HashMap<ContentHash, Place> places_;
  std::map<std::string, Packed> packed_;  // by recipe
};

}  // namespace pumice::compile
