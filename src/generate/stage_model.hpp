// One stage as a model, whose functions share its weights and its part of the cache.
#pragma once

#include <map>
#include <memory>

#include "generate/placement.hpp"
#include "generate/sampling.hpp"
#include "model/loaded_model.hpp"

namespace pumice::generate {

/// A function is compiled when it is first called or prepared. Those that take `rows` take `Limits::padded_rows`.
class StageModel {
 public:
  StageModel(const std::shared_ptr<const Decoder>& decoder, const Stage& stage, const Limits& limits);

  const Device& device() const { return chunk_->device(); }

  // See graphs.hpp.
  model::LoadedModel& page_to_spare() const { return *page_to_spare_; }
  model::LoadedModel& spare_to_page() const { return *spare_to_page_; }
  model::LoadedModel& chunk() const { return *chunk_; }
  model::LoadedModel& batch(int64_t rows) const { return *for_rows(rows).batch; }
  // See sampling.hpp. Only the last stage has these.
  model::LoadedModel& penalty(int64_t rows) const { return *for_rows(rows).penalty; }
  model::LoadedModel& sampler(Sampler sampler, int64_t rows) const { return *for_rows(rows).samplers.at(sampler); }

  uint64_t recordings() const;

 private:
  using Callable = std::shared_ptr<model::LoadedModel>;
  struct RowFunctions {
    Callable batch;
    Callable penalty;
    std::map<Sampler, Callable> samplers;
  };

  const RowFunctions& for_rows(int64_t rows) const { return by_rows_.lower_bound(rows)->second; }

  Callable page_to_spare_;
  Callable spare_to_page_;
  Callable chunk_;
  std::map<int64_t, RowFunctions> by_rows_;  // by the most that they take
};

}  // namespace pumice::generate
