// Who has which page of the cache, and which tokens' keys and values it holds.
#pragma once

#include <list>
#include <span>
#include <vector>

#include "generate/step.hpp"

namespace pumice::generate {

/// The pages form a tree, in which a page's parent holds the tokens before its own. A stream holds a path from the
/// root, and shares its full pages with any stream that starts with the same tokens. A page that nobody holds is idle:
/// it keeps its contents until it is needed for others, the longest idle first.
class PagePool {
 public:
  struct Prefix {
    std::vector<Page> pages;  ///< The full ones.
    Page last = 0;            ///< A page whose first `last_tokens` tokens follow them.
    int64_t last_tokens = 0;
  };

  /// With `spares_fresh_pages`, only a few pages are kept idle while others have never been used. That is for memory
  /// which costs nothing until it is touched.
  PagePool(int64_t pages, bool spares_fresh_pages);

  /// How many pages `extend` can add.
  int64_t available() const { return std::ssize(nodes_) - 1 - held_; }
  int64_t held() const { return held_; }

  /// The longest prefix of `tokens` that is in the cache. The caller then holds its full pages.
  Prefix acquire_prefix(std::span<const int32_t> tokens);
  /// Adds an empty page to a path.
  void extend(std::vector<Page>& path);
  /// Notes that the path now has the keys and values of `tokens`. Those before `known` were noted before.
  void record(std::span<const Page> path, std::span<const int32_t> tokens, int64_t known);
  /// Lets go of a path, and empties it.
  void release(std::vector<Page>& path);

 private:
  struct Node {
    int holders = 0;
    Page parent = 0;
    std::vector<Page> children;
    std::vector<int32_t> tokens;
    std::list<Page>::iterator place_in_idle;
  };

  Page root() const { return static_cast<Page>(nodes_.size() - 1); }
  void hold(Page page);
  void discard(Page page);
  void evict_oldest();

  std::vector<Node> nodes_;  // by page, and then the root
  bool spares_fresh_pages_;
  std::vector<Page> empty_;  // these have been used before
  Page first_fresh_ = 0;
  std::list<Page> idle_;  // the oldest first, so a page comes before its parent
  int64_t held_ = 0;
  int64_t most_held_ = 0;
};

}  // namespace pumice::generate
