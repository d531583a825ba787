#pragma once

#include <towpath/core/os/unique_fd.hpp>

namespace towpath {

/// Lets a listener turn connections away while the process has no descriptor for them. They would
/// otherwise wait in the kernel's queue until their clients time out.
class spare_descriptor {
public:
  spare_descriptor() { restock(); }

  /// For an `accept` that has failed with the `errno` of `cause`. If that is a shortage, this logs
  /// it and closes the next connection. False if it did not, and the caller should pause.
  bool refuse_next(int listener, int cause);

  void restock();

private:
  unique_fd spare_;
};

} // namespace towpath
