#pragma once

#include <towpath/experts/checkpoint/stored_array.hpp>

// The forms that a matrix has in safetensors. docs/expert-formats.md lists their tensors.
namespace towpath::detail::experts {

/// Tells the form of each of an expert's matrices by its tensors.
result<expert_source> locate(const tensor_directory& tensors, const model_config& model,
                             expert_id id);

/// F32, F16, BF16 or FP8, under the matrix's own name.
result<matrix_source> find_floats(tensor_finder& finder);

/// `values` has two FP4 a byte, and `scales` a power of two for each 32.
result<matrix_source> find_mxfp4(tensor_finder& finder, const std::string& values,
                                 const std::string& scales);

/// `values` has two FP4 a byte. There is an FP8 scale for each 16, and one float for all.
result<matrix_source> find_nvfp4(tensor_finder& finder, const std::string& values);

/// The integers of compressed-tensors: packed into words, or else as bytes under the matrix's name.
result<matrix_source> find_compressed_integers(tensor_finder& finder, bool is_packed);

result<matrix_source> find_gptq(tensor_finder& finder);
result<matrix_source> find_awq(tensor_finder& finder);

} // namespace towpath::detail::experts
