#include <towpath/experts/router/gpu_batch.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/gpu/port.hpp>
#include <towpath/core/gpu/range_copy.hpp>
#include <towpath/core/units.hpp>
#include <towpath/experts/host/engine.hpp>

#include <algorithm>

namespace towpath::detail::experts {
namespace {

constexpr std::array members{&token_batch::x, &token_batch::expert_ids, &token_batch::weights,
                             &token_batch::out};

// Rows go up this many bytes at a time, which bounds the pinned memory.
constexpr std::size_t step_bytes = 8 * mib;

} // namespace

bool is_on_gpu(const token_batch& batch) {
  return std::ranges::any_of(members, [&batch](auto member) { return gpu::holds(batch.*member); });
}

result<std::unique_ptr<gpu_batch>> gpu_batch::stage(const token_batch& given,
                                                    const gpu::stop_check& stopped) {
  auto made = std::make_unique<gpu_batch>();
  TOWPATH_TRY(kernels, select_copy_kernels());
  made->kernels_ = kernels;
  made->out_ = given.out;
  made->staged_ = given;
  for (const auto member : members)
    TOWPATH_CHECK(made->gpu_.add(given.*member));
  TOWPATH_CHECK(made->gpu_.wait_until_ready(stopped));
  for (std::size_t at = 0; at < members.size(); ++at) {
    const auto& tensor = given.*members[at];
    if (!gpu::holds(tensor))
      continue;
    made->buffers_[at].resize(tensor.bytes());
    auto& copy = made->staged_.*members[at] =
                     tensor_view::contiguous(made->buffers_[at].data(), tensor.type, tensor.shape);
    if (members[at] != &token_batch::out)
      TOWPATH_CHECK(
          gpu::copy_range(*made->gpu_.way, copy, tensor, {0, tensor.bytes()}, kernels, stopped));
  }
  if (gpu::holds(given.out))
    made->staged_.combine_elsewhere = std::bind_front(&gpu_batch::combine, made.get());
  return made;
}

status gpu_batch::combine(std::size_t first_token, std::size_t count,
                          std::span<const std::byte* const> rows) {
  const auto hidden = static_cast<std::uint32_t>(out_.shape[1]);
  const auto top_k = staged_.top_k();
  // The kernel has no float16.
  if (out_.type == dtype::f16 || top_k == 0) {
    staged_.combine(first_token, count, rows);
    const auto token_bytes = hidden * size_of(out_.type);
    return gpu::copy_range(*gpu_.way, out_, staged_.out,
                           {first_token * token_bytes, (first_token + count) * token_bytes},
                           kernels_);
  }
  const auto type = row_type(staged_.x.type);
  const auto row_bytes = hidden * size_of(type);
  const auto step = std::min(count, divide_up(step_bytes, top_k * row_bytes));
  const auto weights_bytes = round_up(step * top_k * sizeof(float), 16);
  TOWPATH_TRY(mine, gpu_.way->take_lane());
  TOWPATH_TRY(here, mine->staging.of_size(weights_bytes + step * top_k * row_bytes));
  TOWPATH_TRY(there, mine->scratch.of_size(weights_bytes + step * top_k * row_bytes));
  for (std::size_t done = 0; done < count; done += step) {
    const auto tokens = std::min(step, count - done);
    for (std::size_t row = 0; row < tokens * top_k; ++row) {
      const auto* values = rows[done * top_k + row];
      auto* into = gpu::pointer_to(here + weights_bytes + row * row_bytes);
      // A slot with no expert adds zero times zeros, since its own weight may be a NaN.
      const auto weight =
          values == nullptr ? 0 : staged_.weight_at(first_token + done + row / top_k, row % top_k);
      std::memcpy(gpu::pointer_to(here + row * sizeof weight), &weight, sizeof weight);
      if (values == nullptr)
        std::memset(into, 0, row_bytes);
      else
        std::memcpy(into, values, row_bytes);
    }
    const auto out =
        gpu::address_of(out_.data) + (first_token + done) * out_.strides[0] * size_of(out_.type);
    const auto sent = mine->queue->copy(there, here, weights_bytes + tokens * top_k * row_bytes);
    const gpu::combining_job work{{tokens, hidden},
                                  static_cast<std::uint32_t>(top_k),
                                  there + weights_bytes,
                                  there,
                                  out,
                                  out_.strides[0],
                                  out_.strides[1],
                                  type == dtype::bf16,
                                  out_.type == dtype::bf16};
    TOWPATH_CHECK(mine->finish(sent ? mine->queue->launch(work) : sent));
  }
  return {};
}

} // namespace towpath::detail::experts
