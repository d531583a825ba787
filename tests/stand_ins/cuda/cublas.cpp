// cuBLASLt, for products of bfloat16 matrices into floats.

#include "streams.hpp"

#include <cublasLt.h>

namespace towpath::stand_in {
namespace {

/// Column-major.
struct matrix {
  cudaDataType type;
  std::uint64_t rows;
  std::uint64_t columns;
  std::uint64_t leading;

  std::size_t elements() const { return (columns - 1) * leading + rows; }
};

struct operation {
  std::array<bool, 2> transposed{};
};

/// It is also what an algorithm is made of.
struct preference {
  std::uint64_t workspace = 0;
  std::array<std::uint32_t, 4> alignments{256, 256, 256, 256};
};

struct tables {
  handle_table<CUcontext> handles;
  handle_table<matrix> matrices;
  handle_table<operation> operations;
  handle_table<preference> preferences;
};

tables& known = *new tables;

cublasStatus_t blas_call(std::string_view function, const std::function<void()>& body,
                         needs wanted = needs::driver) {
  const auto outcome = call(function, wanted, body);
  return outcome == CUDA_SUCCESS               ? CUBLAS_STATUS_SUCCESS
         : outcome == CUDA_ERROR_NOT_SUPPORTED ? CUBLAS_STATUS_NOT_SUPPORTED
         : is_broken()                         ? CUBLAS_STATUS_EXECUTION_FAILED
                                               : CUBLAS_STATUS_INVALID_VALUE;
}

template <class Handle, class T>
void create(Handle* made, handle_table<T>& table, const T& value) {
  *made = reinterpret_cast<Handle>(table.add(value));
}

template <class T>
T attribute_value(const void* value, std::size_t size) {
  require(size == sizeof(T), CUDA_ERROR_INVALID_VALUE, "the attribute has another size");
  return *static_cast<const T*>(value);
}

/// out = op(a) times op(b)
struct product {
  operation how;
  matrix a;
  matrix b;
  matrix out;

  std::uint64_t depth() const { return how.transposed[0] ? a.rows : a.columns; }

  void run(const std::uint16_t* left, const std::uint16_t* right, float* result) const {
    const auto at = [](const matrix& of, bool transposed, std::uint64_t row, std::uint64_t column) {
      return transposed ? row * of.leading + column : column * of.leading + row;
    };
    for (std::uint64_t column = 0; column < out.columns; ++column)
      for (std::uint64_t row = 0; row < out.rows; ++row) {
        float sum = 0;
        for (std::uint64_t step = 0; step < depth(); ++step)
          sum += gpu::widen_bf16(left[at(a, how.transposed[0], row, step)]) *
                 gpu::widen_bf16(right[at(b, how.transposed[1], step, column)]);
        result[at(out, false, row, column)] = sum;
      }
  }
};

product product_of(const void* how, const void* a, const void* b, const void* c, const void* d) {
  const product made{*known.operations.at(how), *known.matrices.at(a), *known.matrices.at(b),
                     *known.matrices.at(d)};
  const auto [a_turned, b_turned] = made.how.transposed;
  require(made.a.type == CUDA_R_16BF && made.b.type == CUDA_R_16BF && made.out.type == CUDA_R_32F &&
              c == d,
          CUDA_ERROR_NOT_SUPPORTED, "the stand-in does not know this product");
  require((a_turned ? made.a.columns : made.a.rows) == made.out.rows &&
              (b_turned ? made.b.rows : made.b.columns) == made.out.columns &&
              (b_turned ? made.b.columns : made.b.rows) == made.depth(),
          CUDA_ERROR_INVALID_VALUE, "the matrices' shapes do not match");
  return made;
}

} // namespace
} // namespace towpath::stand_in

using namespace towpath;
using namespace towpath::stand_in;

const char* cublasLtGetStatusString(cublasStatus_t status) {
  return status == CUBLAS_STATUS_NOT_SUPPORTED ? "not supported" : "the stand-in has refused";
}

cublasStatus_t cublasLtCreate(cublasLtHandle_t* made) {
  return blas_call(
      __func__, [&] { create(made, known.handles, current_context()); }, needs::context);
}

cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) {
  return blas_call(
      __func__, [&] { known.handles.remove(handle); }, needs::context);
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* made, cudaDataType type,
                                          std::uint64_t rows, std::uint64_t columns,
                                          std::int64_t leading) {
  return blas_call(__func__, [&] {
    require(rows != 0 && columns != 0 && std::cmp_greater_equal(leading, rows),
            CUDA_ERROR_INVALID_VALUE, "the matrix is empty, or its columns overlap");
    create(made, known.matrices, {type, rows, columns, static_cast<std::uint64_t>(leading)});
  });
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t handle) {
  return blas_call(__func__, [&] { known.matrices.remove(handle); });
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* made, cublasComputeType_t compute,
                                        cudaDataType_t scale) {
  return blas_call(__func__, [&] {
    require(compute == CUBLAS_COMPUTE_32F && scale == CUDA_R_32F, CUDA_ERROR_NOT_SUPPORTED,
            "the stand-in computes in floats");
    create(made, known.operations, {});
  });
}

cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t handle) {
  return blas_call(__func__, [&] { known.operations.remove(handle); });
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t handle,
                                              cublasLtMatmulDescAttributes_t name,
                                              const void* value, std::size_t size) {
  return blas_call(__func__, [&] {
    require(name == CUBLASLT_MATMUL_DESC_TRANSA || name == CUBLASLT_MATMUL_DESC_TRANSB,
            CUDA_ERROR_NOT_SUPPORTED, "the stand-in does not know this attribute");
    known.operations.at(handle)->transposed.at(name == CUBLASLT_MATMUL_DESC_TRANSA ? 0 : 1) =
        attribute_value<std::int32_t>(value, size) != CUBLAS_OP_N;
  });
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* made) {
  return blas_call(__func__, [&] { create(made, known.preferences, {}); });
}

cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t handle) {
  return blas_call(__func__, [&] { known.preferences.remove(handle); });
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t handle,
                                                    cublasLtMatmulPreferenceAttributes_t name,
                                                    const void* value, std::size_t size) {
  return blas_call(__func__, [&] {
    const auto wanted = known.preferences.at(handle);
    const unsigned operand = name - CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES;
    if (name == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES)
      wanted->workspace = attribute_value<std::uint64_t>(value, size);
    else if (operand < wanted->alignments.size())
      wanted->alignments.at(operand) = attribute_value<std::uint32_t>(value, size);
    else
      throw refusal{CUDA_ERROR_NOT_SUPPORTED, "the stand-in does not know this attribute"};
  });
}

// The algorithm takes all the workspace and alignment that the preference allows.
cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t handle, cublasLtMatmulDesc_t how,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t wanted, int room,
                                              cublasLtMatmulHeuristicResult_t best[], int* found) {
  return blas_call(__func__, [&] {
    known.handles.at(handle);
    product_of(how, a, b, c, d);
    require(room > 0, CUDA_ERROR_INVALID_VALUE, "there is no room for a result");
    const auto algorithm = *known.preferences.at(wanted);
    best[0] = {.workspaceSize = algorithm.workspace, .state = CUBLAS_STATUS_SUCCESS};
    std::memcpy(&best[0].algo, &algorithm, sizeof algorithm);
    *found = 1;
  });
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t how, const void* alpha,
                              const void* a, cublasLtMatrixLayout_t a_layout, const void* b,
                              cublasLtMatrixLayout_t b_layout, const void* beta, const void* c,
                              cublasLtMatrixLayout_t c_layout, void* d,
                              cublasLtMatrixLayout_t d_layout, const cublasLtMatmulAlgo_t* chosen,
                              void* workspace, std::size_t workspace_size, cudaStream_t on) {
  const auto body = [&] {
    const auto stream = stream_at(on);
    require(*known.handles.at(handle) == current_context() && stream->owner == current_context(),
            CUDA_ERROR_INVALID_HANDLE, "the handle or the stream is of another context");
    const auto planned = product_of(how, a_layout, b_layout, c_layout, d_layout);
    require(*static_cast<const float*>(alpha) == 1 && *static_cast<const float*>(beta) == 0,
            CUDA_ERROR_NOT_SUPPORTED, "the stand-in does not scale");
    preference algorithm;
    std::memcpy(static_cast<void*>(&algorithm), chosen, sizeof algorithm);
    const std::array starts{gpu::address_of(a), gpu::address_of(b), gpu::address_of(c),
                            gpu::address_of(d)};
    for (std::size_t at = 0; at < starts.size(); ++at)
      require(starts.at(at) % algorithm.alignments.at(at) == 0, CUDA_ERROR_NOT_SUPPORTED,
              "a matrix is less aligned than the preference said");
    require(workspace_size >= algorithm.workspace && gpu::address_of(workspace) % 256 == 0,
            CUDA_ERROR_INVALID_VALUE, "the workspace is too small, or not aligned to 256 bytes");
    enqueue(*stream, [=](memory_view& memory) {
      if (algorithm.workspace != 0)
        memory.reach(gpu::address_of(workspace), algorithm.workspace);
      planned.run(
          reinterpret_cast<std::uint16_t*>(memory.reach(starts[0], 2 * planned.a.elements())),
          reinterpret_cast<std::uint16_t*>(memory.reach(starts[1], 2 * planned.b.elements())),
          reinterpret_cast<float*>(memory.reach(starts[3], 4 * planned.out.elements())));
      return true;
    });
  };
  return blas_call(__func__, body, needs::context);
}
