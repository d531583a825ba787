#pragma once

#include <towpath/core/result.hpp>
#include <towpath/core/tensor_view.hpp>

namespace towpath {

enum class store_mode {
  /// Streaming for copies that outgrow the cache, on processors where that is faster.
  automatic,
  cached,
  /// Past the cache, wherever alignment allows.
  streaming,
};

struct copy_options {
  /// The most threads to use. Zero picks by the size of the copy.
  unsigned threads = 0;
  store_mode stores = store_mode::automatic;
};

/// Copies between two tensors of one shape and dtype, with any strides, using the "copy" backend
/// that the registry selects. The two must share no elements. A tensor on a GPU is copied after the
/// work on its stream.
status strided_copy(const tensor_view& destination, const tensor_view& source,
                    const copy_options& options = {});

} // namespace towpath
