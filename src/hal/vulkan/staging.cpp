// Moving bytes between the host and memory that it cannot map, through a bounded amount that it can.
#include "hal/vulkan/staging.hpp"

#include <algorithm>
#include <cstring>

#include "hal/vulkan/command_buffer.hpp"

namespace pumice::hal::vulkan {
namespace {

// The host takes ten times as long to copy this much as to submit it.
constexpr uint64_t kPieceBytes = uint64_t{2} << 20;

/// The part of the first `total` bytes of `whole` that goes into the piece at `offset`.
BufferRange part_of(const BufferRange& whole, uint64_t total, uint64_t offset) {
  return {.buffer = whole.buffer, .offset = whole.offset + offset, .size = std::min(kPieceBytes, total - offset)};
}

}  // namespace

struct Staging::Piece {
  Piece(const std::shared_ptr<Context>& context, const std::shared_ptr<Allocator>& allocator)
      : buffer(std::make_shared<Buffer>(allocator, kPieceBytes, Memory::kReadback, Purpose::kStaging)),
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

const std::shared_ptr<Staging::Piece>& Staging::idle_piece(Lane& lane, uint64_t offset) {
  std::shared_ptr<Piece>& piece = lane.pieces[offset / kPieceBytes % lane.pieces.size()];
  if (!piece) piece = std::make_shared<Piece>(context_, allocator_);
  queue_->wait(piece->last_submit);
  return piece;
}

void Staging::start_copy(const std::shared_ptr<Piece>& piece, const Copy& copy) {
  piece->commands.begin();
  piece->commands.add(copy);
  piece->commands.end();
  const std::array handles = {piece->commands.handle()};
  piece->last_submit = queue_->submit(handles, {piece, copy.from.buffer, copy.to.buffer});
}

void Staging::write(const BufferRange& destination, std::span<const std::byte> bytes) {
  Lane& lane = take_lane();
  const std::scoped_lock lock(std::adopt_lock, lane.mutex);
  uint64_t last_submit = 0;
  for (uint64_t offset = 0; offset < bytes.size(); offset += kPieceBytes) {
    const std::shared_ptr<Piece>& piece = idle_piece(lane, offset);
    const BufferRange part = part_of(destination, bytes.size(), offset);
    std::memcpy(piece->buffer->mapped(), &bytes[offset], part.size);
    start_copy(piece, {.from = {.buffer = piece->buffer, .size = part.size}, .to = part});
    last_submit = piece->last_submit;
  }
  queue_->wait(last_submit);
}

void Staging::read(const BufferRange& source, std::span<std::byte> bytes) {
  Lane& lane = take_lane();
  const std::scoped_lock lock(std::adopt_lock, lane.mutex);
  const auto fetch = [&](uint64_t offset) {
    if (offset >= bytes.size()) return;
    const std::shared_ptr<Piece>& piece = idle_piece(lane, offset);
    const BufferRange part = part_of(source, bytes.size(), offset);
    start_copy(piece, {.from = part, .to = {.buffer = piece->buffer, .size = part.size}});
  };
  fetch(0);
  for (uint64_t offset = 0; offset < bytes.size(); offset += kPieceBytes) {
    fetch(offset + kPieceBytes);
    std::memcpy(&bytes[offset], idle_piece(lane, offset)->buffer->mapped(), part_of(source, bytes.size(), offset).size);
  }
}

void Staging::trim() {
  for (Lane& lane : lanes_) {
    if (const std::unique_lock lock(lane.mutex, std::try_to_lock); lock) lane.pieces = {};
  }
}

}  // namespace pumice::hal::vulkan
