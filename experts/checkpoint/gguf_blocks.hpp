#pragma once

#include <towpath/experts/checkpoint/matrix_source.hpp>

namespace towpath::detail::experts {

/// A matrix in a GGUF tensor of [experts, rows, inputs]. `bias` may be null.
result<matrix_source> gguf_matrix(const matrix_layout& layout, std::size_t experts,
                                  const stored_tensor& values, const stored_tensor* bias);

} // namespace towpath::detail::experts
