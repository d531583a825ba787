#include <towpath/core/gpu/cuda/libraries.hpp>

#ifdef TOWPATH_CUBLAS

#include <towpath/core/units.hpp>

#include <cublasLt.h>

#include <map>

namespace towpath::gpu::cuda {
namespace {

// What NVIDIA recommends from Hopper on.
constexpr std::uint64_t workspace_bytes = 32 * mib;
constexpr std::size_t max_plans = 4096;

/// What is called here is the same in both versions, and an engine's image has either.
struct cublas {
  shared_library library{CUBLAS_VER_MAJOR == 12
                             ? shared_library::any_of({"libcublasLt.so.12", "libcublasLt.so.13"})
                             : shared_library::any_of({"libcublasLt.so.13", "libcublasLt.so.12"})};
  TOWPATH_SYMBOL(cublasLtCreate);
  TOWPATH_SYMBOL(cublasLtDestroy);
  TOWPATH_SYMBOL(cublasLtGetStatusString);
  TOWPATH_SYMBOL(cublasLtMatmulDescCreate);
  TOWPATH_SYMBOL(cublasLtMatmulDescDestroy);
  TOWPATH_SYMBOL(cublasLtMatmulDescSetAttribute);
  TOWPATH_SYMBOL(cublasLtMatrixLayoutCreate);
  TOWPATH_SYMBOL(cublasLtMatrixLayoutDestroy);
  TOWPATH_SYMBOL(cublasLtMatmulPreferenceCreate);
  TOWPATH_SYMBOL(cublasLtMatmulPreferenceDestroy);
  TOWPATH_SYMBOL(cublasLtMatmulPreferenceSetAttribute);
  TOWPATH_SYMBOL(cublasLtMatmulAlgoGetHeuristic);
  TOWPATH_SYMBOL(cublasLtMatmul);

  status check(cublasStatus_t outcome) const {
    return outcome == CUBLAS_STATUS_SUCCESS
               ? status{}
               : fail(errc::io, "cuBLASLt has failed: {}", cublasLtGetStatusString(outcome));
  }

  template <class T, class Create, class Destroy, class... Arguments>
  status make(std::shared_ptr<T>& into, Create create, Destroy destroy,
              Arguments... arguments) const {
    T* made = nullptr;
    TOWPATH_CHECK(check(create(&made, arguments...)));
    into = {made, destroy};
    return {};
  }
};

/// cuBLAS is column-major, so it computes out's transpose: weights' transpose times in.
struct plan {
  std::shared_ptr<cublasLtMatmulDescOpaque_t> operation;
  std::shared_ptr<cublasLtMatrixLayoutOpaque_t> weights;
  std::shared_ptr<cublasLtMatrixLayoutOpaque_t> in;
  std::shared_ptr<cublasLtMatrixLayoutOpaque_t> out;
  cublasLtMatmulHeuristicResult_t best;
};

class cublas_multiplier final : public multiplier {
public:
  cublas_multiplier(const cublas& api, cublasLtHandle_t handle, memory workspace)
      : api_(api), handle_(handle), workspace_(std::move(workspace)) {}

  ~cublas_multiplier() override { api_.cublasLtDestroy(handle_); }

  status multiply(const matrix_product& product, CUstream queue) override {
    if (plans_.size() == max_plans)
      plans_.clear();
    const auto [found, fresh] = plans_.try_emplace({product.rows, product.inputs, product.outputs});
    auto& how = found->second;
    if (auto planned = fresh ? make_plan(product, how) : status{}; !planned) {
      plans_.erase(found);
      return planned;
    }
    const float one = 1;
    const float zero = 0;
    auto* out = pointer_to(product.out);
    return api_.check(api_.cublasLtMatmul(
        handle_, how.operation.get(), &one, pointer_to(product.weights), how.weights.get(),
        pointer_to(product.in), how.in.get(), &zero, out, how.out.get(), out, how.out.get(),
        &how.best.algo, pointer_to(workspace_.start), workspace_.size, queue));
  }

private:
  status make_plan(const matrix_product& product, plan& made) const {
    const auto describe = [this](auto& matrix, cudaDataType type, std::uint32_t rows,
                                 std::uint32_t columns) {
      return api_.make(matrix, api_.cublasLtMatrixLayoutCreate, api_.cublasLtMatrixLayoutDestroy,
                       type, rows, columns, rows);
    };
    TOWPATH_CHECK(describe(made.weights, CUDA_R_16BF, product.inputs, product.outputs));
    TOWPATH_CHECK(describe(made.in, CUDA_R_16BF, product.inputs, product.rows));
    TOWPATH_CHECK(describe(made.out, CUDA_R_32F, product.outputs, product.rows));
    TOWPATH_CHECK(api_.make(made.operation, api_.cublasLtMatmulDescCreate,
                            api_.cublasLtMatmulDescDestroy, CUBLAS_COMPUTE_32F, CUDA_R_32F));
    const std::int32_t transposed = CUBLAS_OP_T;
    TOWPATH_CHECK(api_.check(api_.cublasLtMatmulDescSetAttribute(
        made.operation.get(), CUBLASLT_MATMUL_DESC_TRANSA, &transposed, sizeof transposed)));

    std::shared_ptr<cublasLtMatmulPreferenceOpaque_t> preferences;
    const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t name, auto value) {
      return api_.check(
          api_.cublasLtMatmulPreferenceSetAttribute(preferences.get(), name, &value, sizeof value));
    };
    TOWPATH_CHECK(api_.make(preferences, api_.cublasLtMatmulPreferenceCreate,
                            api_.cublasLtMatmulPreferenceDestroy));
    TOWPATH_CHECK(prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, workspace_.size));
    // It would otherwise assume 256.
    for (const auto matrix :
         {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
          CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES})
      TOWPATH_CHECK(prefer(matrix, std::uint32_t{16}));
    int found = 0;
    TOWPATH_CHECK(api_.check(api_.cublasLtMatmulAlgoGetHeuristic(
        handle_, made.operation.get(), made.weights.get(), made.in.get(), made.out.get(),
        made.out.get(), preferences.get(), 1, &made.best, &found)));
    return api_.check(found == 0 ? CUBLAS_STATUS_NOT_SUPPORTED : made.best.state);
  }

  const cublas& api_;
  cublasLtHandle_t handle_;
  memory workspace_;
  std::map<std::array<std::uint32_t, 3>, plan> plans_;
};

} // namespace

status check_cublas() {
  TOWPATH_CHECK(load_table<cublas>());
  return {};
}

result<std::unique_ptr<multiplier>> make_multiplier(device& owner) {
  TOWPATH_TRY(api, load_table<cublas>());
  TOWPATH_TRY(workspace, owner.allocate(workspace_bytes));
  cublasLtHandle_t handle = nullptr;
  TOWPATH_CHECK(api->check(api->cublasLtCreate(&handle)));
  return std::unique_ptr<multiplier>{std::make_unique<cublas_multiplier>(*api, handle, workspace)};
}

} // namespace towpath::gpu::cuda

#else

namespace towpath::gpu::cuda {

status check_cublas() {
  return built_without("cuBLASLt");
}

result<std::unique_ptr<multiplier>> make_multiplier(device&) {
  return check_cublas().error();
}

} // namespace towpath::gpu::cuda

#endif
