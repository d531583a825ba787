#pragma once

#include <towpath/core/backend_registry.hpp>
#include <towpath/core/gpu/access.hpp>
#include <towpath/core/gpu/background.hpp>
#include <towpath/core/gpu/device.hpp>

#include <array>

namespace towpath::gpu {

/// Memory that is kept for the next user, since freeing any would wait for the whole device.
class kept_buffer {
public:
  /// The last is on the device too, and registered for `direct_file`s if they let it be.
  enum class kind { pinned, on_device, for_files };

  kept_buffer(device& owner, kind where) : owner_(owner), where_(where) {}

  /// Growing loses the contents.
  result<address> of_size(std::size_t size);

private:
  device& owner_;
  kind where_;
  std::vector<memory> generations_;
};

/// Two streams and their buffers, which one thread has at a time. Different lanes overlap.
struct lane {
  lane(device& owner, std::unique_ptr<stream> urgent, std::unique_ptr<stream> patient);

  /// Drains both streams, and returns the first failure.
  status finish(const status& so_far = {}) const;

  device& hardware;
  /// For copies, and for kernels that go ahead of the engine's.
  std::unique_ptr<stream> queue;
  /// For kernels that must not.
  std::unique_ptr<stream> background;
  kept_buffer staging;
  kept_buffer scratch;
  kept_buffer file_scratch;
  /// What a kernel is told, and its copy on the GPU.
  kept_buffer table;
  kept_buffer table_copy;
};

/// One GPU, with the lanes that all of this process's transfers share. Thread-safe.
class port : public std::enable_shared_from_this<port> {
public:
  port(std::shared_ptr<device> opened, int index, scheduler later = run_in_background)
      : device_(std::move(opened)), index_(index), later_(std::move(later)) {}

  device& hardware() const { return *device_; }
  device_id id() const { return {device_kind::cuda, index_}; }

  /// `run_in_background`, or a simulation's own.
  const scheduler& later() const { return later_; }

  /// It must be finished before it is dropped. There are never more than copies under way.
  result<std::shared_ptr<lane>> take_lane();

  /// A stream of ours on which nothing is ever queued, for DLPack's producers to hold up.
  result<std::uintptr_t> intake_stream();

  /// For work that must follow what is on `caller_stream` now.
  result<access> after(std::uintptr_t caller_stream);

private:
  std::shared_ptr<device> device_;
  int index_;
  scheduler later_;
  std::mutex mutex_;
  std::vector<std::unique_ptr<lane>> idle_;
  std::array<std::unique_ptr<stream>, 8> intakes_;
};

/// Asks `done` until it is true, it fails, or `stopped`.
status poll(const std::function<result<bool>()>& done, const stop_check& stopped);

/// Through the registry's backend of the kind "device".
result<std::shared_ptr<port>> open(device_id where);

/// A `backend_constraints::probe` for what needs this library and a GPU.
std::function<std::optional<std::string>()> probe_for(library needed);

backend cuda_backend();

/// For tests: puts a double in CUDA's place.
void replace_platform(std::shared_ptr<platform> fresh);

} // namespace towpath::gpu
