#pragma once

#include <towpath/core/ids.hpp>
#include <towpath/core/result.hpp>

#include <memory>
#include <utility>

namespace towpath {

class kv_driver;

/// Pinned blocks, or space to store into. It gives itself back when destroyed. The node takes it
/// back if this process dies, and a pin also if this process hangs.
class kv_lease {
public:
  kv_lease() = default;
  kv_lease(kv_lease&& other) noexcept { *this = std::move(other); }
  kv_lease& operator=(kv_lease&& other) noexcept;
  ~kv_lease();

  /// How many blocks it covers.
  std::size_t blocks() const { return blocks_; }

  /// Fails with `stale_handle` the second time, and after a store has used it.
  status release();

private:
  friend class kv_cache;

  std::shared_ptr<kv_driver> driver_;
  lease_id id_{};
  std::size_t blocks_ = 0;
};

} // namespace towpath
