// Who has which page of the cache, and which tokens' keys and values it holds.
#include "generate/page_pool.hpp"

#include <algorithm>

#include "base/check.hpp"

namespace pumice::generate {
namespace {

// Where fresh pages are spared, this many stay idle, or as many as were ever held at once. So any conversation is kept
// whole, and memory does not grow with the number of requests.
constexpr int64_t kLeastIdlePages = 32;

}  // namespace

PagePool::PagePool(int64_t pages, bool spares_fresh_pages)
    : nodes_(pages + 1), spares_fresh_pages_(spares_fresh_pages) {}

PagePool::Prefix PagePool::acquire_prefix(std::span<const int32_t> tokens) {
  Prefix prefix;
  Page deepest = root();
  // Streams that ran side by side may have computed the same page twice, so there can be several paths to follow.
  for (std::vector<Page> matches{root()};;) {
    std::vector<Page> next;
    prefix.last_tokens = 0;
    for (const Page parent : matches) {
      for (const Page page : nodes_[parent].children) {
        const int64_t common = std::ranges::mismatch(tokens, nodes_[page].tokens).in1 - tokens.begin();
        if (common == kPageTokens) next.push_back(page);
        if (common > prefix.last_tokens) std::tie(prefix.last, prefix.last_tokens) = std::pair(page, common);
      }
    }
    if (next.empty()) break;
    deepest = next.front();
    tokens = tokens.subspan(kPageTokens);
    matches = std::move(next);
  }
  for (Page page = deepest; page != root(); page = nodes_[page].parent) {
    hold(page);
    prefix.pages.push_back(page);
  }
  std::ranges::reverse(prefix.pages);
  return prefix;
}

void PagePool::hold(Page page) {
  if (nodes_[page].holders++ > 0) return;
  idle_.erase(nodes_[page].place_in_idle);
  ++held_;
}

void PagePool::extend(std::vector<Page>& path) {
  ensure(available() > 0, "the cache has no page left");
  most_held_ = std::max(most_held_, held_ + 1);
  const bool has_enough_idle = spares_fresh_pages_ && std::ssize(idle_) > std::max(kLeastIdlePages, most_held_);
  if (empty_.empty() && (first_fresh_ == root() || has_enough_idle)) evict_oldest();
  if (empty_.empty()) empty_.push_back(first_fresh_++);

  const Page page = empty_.back();
  const Page parent = path.empty() ? root() : path.back();
  path.push_back(page);
  empty_.pop_back();
  nodes_[page] = {.holders = 1, .parent = parent};
  nodes_[parent].children.push_back(page);
  ++held_;
}

void PagePool::record(std::span<const Page> path, std::span<const int32_t> tokens, int64_t known) {
  for (int64_t position = known; position < std::ssize(tokens); ++position)
    nodes_[path[position / kPageTokens]].tokens.push_back(tokens[position]);
}

void PagePool::release(std::vector<Page>& path) {
  for (; !path.empty(); path.pop_back()) {
    Node& node = nodes_[path.back()];
    if (--node.holders > 0) continue;
    --held_;
    if (node.tokens.empty()) {
      discard(path.back());
    } else {
      node.place_in_idle = idle_.insert(idle_.end(), path.back());
    }
  }
}

void PagePool::evict_oldest() {
  discard(idle_.front());
  idle_.pop_front();
}

void PagePool::discard(Page page) {
  ensure(nodes_[page].children.empty(), "a page of the cache goes before those that follow it");
  std::erase(nodes_[nodes_[page].parent].children, page);
  empty_.push_back(page);
}

}  // namespace pumice::generate
