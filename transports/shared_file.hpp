#pragma once

#include <towpath/core/os/mapping.hpp>
#include <towpath/core/os/unique_fd.hpp>

namespace towpath {

/// A mapped memfd. It has no name in any file system, so it ends with its last process, and its
/// size is sealed, so no peer can make an access to it fault.
class shared_file {
public:
  enum class mode {
    /// All memory is taken now, in huge pages where the kernel has them.
    resident,
    /// Memory is taken on first write, and only the creator can write.
    sparse_owner_writes,
  };

  static result<shared_file> create(const char* name, std::size_t size, mode how);

  /// Maps a descriptor that a peer sent, after checking its seals.
  static result<shared_file> attach(unique_fd file, bool writable);

  int descriptor() const { return file_.get(); }
  std::byte* data() const { return memory_.data(); }
  std::size_t size() const { return memory_.size(); }

private:
  unique_fd file_;
  mapping memory_;
};

} // namespace towpath
