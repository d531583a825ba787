#pragma once

namespace towpath {

/// Lets a listener turn connections away while the process has no descriptor for them. They would
/// otherwise wait in the kernel's queue until their clients time out.
///
/// All share one descriptor, which the first takes. A limit that is lowered later spares only low
/// numbers, so the first should be made early. Thread-safe.
class spare_descriptor {
public:
  spare_descriptor();
  spare_descriptor(const spare_descriptor&) = delete;
  spare_descriptor& operator=(const spare_descriptor&) = delete;
  ~spare_descriptor();

  /// For an `accept` that has failed with the `errno` of `cause`. If that is a shortage, this logs
  /// it and closes the next connection. False if it did not, and the caller should pause.
  static bool refuse_next(int listener, int cause);

  /// Takes the descriptor again, if another thread got its number during a refusal.
  static void restock();
};

} // namespace towpath
