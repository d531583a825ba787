#pragma once

#include <towpath/kv/medium.hpp>

namespace towpath {

/// Where `object_medium::get` delivers an object.
struct object_reader {
  /// Takes the bytes at `position` of the object. Call it once with all of them, or part by part.
  /// It returns false when it wants no more.
  std::function<bool(std::uint64_t position, std::span<const std::byte> bytes)> receive;
  /// When a `get` that waits for a network should give up.
  time_point deadline = never;
};

/// A medium for anything that keeps bytes under names: a folder, a map, a bucket, a database.
///
/// Each block is one object. Its name and its bytes hold all that a restart needs, checksums
/// included, so an object that comes back short, changed or not at all is a miss. A name has at
/// most 200 hexadecimal digits and dashes. Calls come from several threads at once, and may block.
class object_medium : public medium {
public:
  object_medium();
  ~object_medium() override;

  /// The names of all objects. Those that `put` was never given are left alone.
  virtual result<std::vector<std::string>> names(time_point deadline) = 0;

  /// Returns once the object would outlive this process, if the medium outlives it at all.
  virtual status put(const std::string& name, std::span<const std::byte> bytes) = 0;

  /// For these two, an object that does not exist is no failure, with or without `not_found`.
  virtual status get(const std::string& name, const object_reader& reader) = 0;
  virtual status remove(const std::string& name) = 0;

  /// Makes the calls that have ended outlive a power loss, if they do not by themselves.
  virtual status flush() { return {}; }

  /// Four reads and four writes at once. A block counts as its object's size, and at least 4 KiB.
  medium_traits traits() const override;

  /// Asks for the `names` again, so that objects go whichever node has put them.
  result<std::uint64_t> purge(const std::function<bool(const kv::block_space&)>& takes) override;

  result<kv::inventory> list(time_point deadline) final;
  status write(const kv::block_space& space, std::span<kv::block_io> blocks) final;
  status read(const kv::block_space& space, std::span<kv::block_io> blocks) final;
  void erase(std::span<const kv::record_id> records) final;
  status sync(bool through_device_cache) final;

private:
  class catalog;
  std::unique_ptr<catalog> catalog_;
};

} // namespace towpath
