// Moving bytes between the host and memory that it cannot map, through a bounded amount that it can.
#include "hal/vulkan/staging.hpp"

#include <algorithm>
#include <cstring>

#include "hal/vulkan/command_buffer.hpp"

namespace pumice::hal::vulkan {
namespace {

// The host takes ten times as long to copy this much as to submit it.
constexpr uint64_t kChunkBytes = uint64_t{2} << 20;

/// The part of the first `total` bytes of `whole` that goes into the chunk at `offset`.
BufferRange part_of(const BufferRange& whole, uint64_t total, uint64_t offset) {
  return {.buffer = whole.buffer, .offset = whole.offset + offset, .size = std::min(kChunkBytes, total - offset)};
}

}  // namespace

struct Staging::Chunk {
  Chunk(const std::shared_ptr<Context>& context, const std::shared_ptr<Allocator>& allocator)
      : buffer(std::make_shared<Buffer>(allocator, kChunkBytes, Memory::kReadback, Purpose::kStaging)),
        commands(context) {}

  std::shared_ptr<Buffer> buffer;
  CommandBuffer commands;
  uint64_t last_submit = 0;
};

Staging::Lane& Staging::take_lane() {
  for (Lane& lane : lanes_) {
    if (lane.mutex.try_lock()) return lane;
  }
  Lane& lane = lanes_[turn_++ % lanes_.size()];
  lane.mutex.lock();
  return lane;
}

const std::shared_ptr<Staging::Chunk>& Staging::idle_chunk(Lane& lane, uint64_t offset) {
  std::shared_ptr<Chunk>& chunk = lane.chunks[offset / kChunkBytes % lane.chunks.size()];
  if (!chunk) chunk = std::make_shared<Chunk>(context_, allocator_);
  queue_->wait(chunk->last_submit);
  return chunk;
}

void Staging::start_copy(const std::shared_ptr<Chunk>& chunk, const Copy& copy) {
  chunk->commands.begin();
  chunk->commands.add(copy);
  chunk->commands.end();
  const std::array handles = {chunk->commands.handle()};
  chunk->last_submit = queue_->submit(handles, {chunk, copy.from.buffer, copy.to.buffer});
}

void Staging::write(const BufferRange& destination, std::span<const std::byte> bytes) {
  Lane& lane = take_lane();
  const std::scoped_lock lock(std::adopt_lock, lane.mutex);
  uint64_t last_submit = 0;
  for (uint64_t offset = 0; offset < bytes.size(); offset += kChunkBytes) {
    const std::shared_ptr<Chunk>& chunk = idle_chunk(lane, offset);
    const BufferRange part = part_of(destination, bytes.size(), offset);
    std::memcpy(chunk->buffer->mapped(), &bytes[offset], part.size);
    start_copy(chunk, {.from = {.buffer = chunk->buffer, .size = part.size}, .to = part});
    last_submit = chunk->last_submit;
  }
  queue_->wait(last_submit);
}

void Staging::read(const BufferRange& source, std::span<std::byte> bytes) {
  Lane& lane = take_lane();
  const std::scoped_lock lock(std::adopt_lock, lane.mutex);
  const auto fetch = [&](uint64_t offset) {
    if (offset >= bytes.size()) return;
    const std::shared_ptr<Chunk>& chunk = idle_chunk(lane, offset);
    const BufferRange part = part_of(source, bytes.size(), offset);
    start_copy(chunk, {.from = part, .to = {.buffer = chunk->buffer, .size = part.size}});
  };
  fetch(0);
  for (uint64_t offset = 0; offset < bytes.size(); offset += kChunkBytes) {
    fetch(offset + kChunkBytes);
    std::memcpy(&bytes[offset], idle_chunk(lane, offset)->buffer->mapped(), part_of(source, bytes.size(), offset).size);
  }
}

void Staging::trim() {
  for (Lane& lane : lanes_) {
    if (const std::unique_lock lock(lane.mutex, std::try_to_lock); lock) lane.chunks = {};
  }
}

}  // namespace pumice::hal::vulkan
