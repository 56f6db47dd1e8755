// The builder for front ends that live outside the library: they call its functions by name. Not public.
#pragma once

#include <exception>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "pumice/model.hpp"

namespace pumice {
class Builder;
class Source;
}  // namespace pumice

namespace pumice::recipe {

struct ValueId {
  size_t index = 0;
};

/// A size that is not constant. Sizes that are provably equal have one index.
struct SizeId {
  size_t index = 0;
};

/// An argument or a result.
struct Term {
  std::variant<std::monostate, bool, int64_t, double, std::string, DType, ValueId, SizeId, HostView, std::vector<Term>>
      content;
};

struct Tables;

/// One graph under construction.
class PUMICE_API Draft {
 public:
  explicit Draft(Builder& builder);
  ~Draft();
  Draft(const Draft&) = delete;
  Draft& operator=(const Draft&) = delete;

  /// Calls one of the functions that vocabulary.cpp lists.
  Term call(std::string_view name, const std::vector<Term>& arguments);

  Tables& tables() const { return *tables_; }

 private:
  std::unique_ptr<Tables> tables_;
};

/// A model as the code that builds it.
struct Recipe {
  std::vector<TensorInfo> inputs;
  std::vector<TensorInfo> outputs;
  /// Gives the outputs for the inputs. It runs again for each call that earlier compilations do not cover.
  std::function<std::vector<ValueId>(Draft&, const std::vector<ValueId>&)> build;
};

PUMICE_API std::shared_ptr<const Source> open(Recipe recipe);

/// Builds a graph only to see what goes wrong. The runtime supplies this, as it has the evaluator.
PUMICE_API void rehearse(const std::function<void(Draft&)>& build);

}  // namespace pumice::recipe
