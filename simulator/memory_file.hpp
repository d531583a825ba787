#pragma once

#include <towpath/core/wire.hpp>
#include <towpath/kv/tiers/disk/disk_file.hpp>

#include <algorithm>
#include <cerrno>
#include <functional>

namespace towpath::simulator {

/// The bytes of a file, as they outlive a node.
struct file_contents {
  byte_buffer bytes;
  /// What the device had for sure at the last flush.
  byte_buffer durable;
  /// What its file system has room for.
  std::uint64_t room = UINT64_MAX;
};

/// A pool file in memory, for one thread.
class memory_file final : public kv::disk::disk_file {
public:
  /// Runs before each operation, and may shorten or fail it.
  using saboteur = std::function<void(kv::disk::file_direction, kv::disk::file_operation&)>;

  explicit memory_file(std::shared_ptr<file_contents> contents, saboteur before = {})
      : contents_(std::move(contents)), before_(std::move(before)) {}

  const std::string& name() const override { return name_; }
  std::uint64_t size() const override { return contents_->bytes.size(); }

  std::uint64_t resize(std::uint64_t bytes) override {
    contents_->bytes.resize(std::min(bytes, std::max(size(), contents_->room)));
    return size();
  }

  void run(kv::disk::file_direction direction,
           std::span<kv::disk::file_operation> operations) override {
    for (auto& each : operations) {
      if (before_)
        before_(direction, each);
      if (each.offset + each.bytes.size() > size())
        each.failure = ENODATA;
      if (each.failure != 0)
        continue;
      const auto stored = std::span{contents_->bytes}.subspan(each.offset, each.bytes.size());
      if (direction == kv::disk::file_direction::write)
        std::ranges::copy(each.bytes, stored.begin());
      else
        std::ranges::copy(stored, each.bytes.begin());
    }
  }

  status flush() override {
    contents_->durable = contents_->bytes;
    return {};
  }

private:
  std::string name_ = "a simulated file";
  std::shared_ptr<file_contents> contents_;
  saboteur before_;
};

} // namespace towpath::simulator
