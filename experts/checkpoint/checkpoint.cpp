#include <towpath/experts/checkpoint/checkpoint.hpp>

#include <towpath/core/checksum.hpp>
#include <towpath/core/fail.hpp>

namespace towpath::detail::experts {
namespace {

constexpr std::size_t sampled_values = 32;

template <class T, std::size_t Size>
void mix(std::uint64_t& digest, std::span<T, Size> values) {
  digest = checksum_of(std::as_bytes(values), digest);
}

} // namespace

result<std::shared_ptr<checkpoint>> checkpoint::open(const file_opener& open_file,
                                                     std::optional<weight_format> quantised) {
  TOWPATH_TRY(text, read_whole(open_file, "config.json"));
  TOWPATH_TRY(config, model_config::parse(text));
  TOWPATH_TRY(tensors, tensor_directory::open(open_file));
  auto made = std::make_shared<checkpoint>();
  made->config_ = std::move(config);
  made->tensors_ = std::move(tensors);
  TOWPATH_CHECK(made->survey());
  made->shape_.format = quantised.value_or(made->shape_.format);
  return made;
}

result<expert_source> checkpoint::source_of(expert_id id) {
  const std::lock_guard lock{mutex_};
  return locate(tensors_, config_, id);
}

status checkpoint::survey() {
  TOWPATH_TRY(first, source_of({config_.layers[0], 0}));
  shape_ = {config_.hidden,
            config_.intermediate,
            config_.gate,
            first[0].format,
            config_.fp8_block[1] / group_inputs,
            config_.is_gpt_oss()};
  const std::array sizes{config_.hidden, config_.intermediate, config_.experts_per_layer};
  mix(fingerprint_, std::span{sizes});
  mix(fingerprint_, std::span{config_.layers});
  mix(fingerprint_, std::span{&config_.gate, 1});
  for (const auto layer : config_.layers)
    for (std::uint32_t index = 0; index < config_.experts_per_layer; ++index) {
      TOWPATH_TRY(source, source_of({layer, index}));
      for (const auto& matrix : source)
        if (matrix.format != shape_.format)
          return matrix.values.blame(fmt::format("it is {}, but the first expert is {}",
                                                 to_string(matrix.format),
                                                 to_string(shape_.format)));
      std::vector<float> sample(std::min(sampled_values, source[2].inputs));
      TOWPATH_CHECK(source[2].read(index, 1, sample.size(),
                                   [&](auto, const source_row& row, float) { row.widen(sample); }));
      mix(fingerprint_, std::span{sample});
    }
  return {};
}

result<expert_ptr> checkpoint::load(expert_id id) {
  TOWPATH_TRY(source, source_of(id));
  TOWPATH_TRY(made, expert::create(shape_));
  std::vector<float> values;
  for (const auto& matrix : source) {
    const bool down = &matrix == &source[2];
    const auto& into = down ? made->down : made->gate_up;
    values.resize(matrix.inputs);
    const auto take = [&, &digest = made->fingerprint](std::size_t at, const source_row& row,
                                                       float bias) {
      const auto output = down ? at : expert::output_of(at, &matrix == &source[1]);
      pack_row(into, output, row);
      if (into.bias != nullptr)
        into.bias[output] = bias;
      row.widen(values);
      mix(digest, std::span{values});
      mix(digest, std::span{&bias, 1});
    };
    TOWPATH_CHECK(matrix.read(id.index, matrix.outputs, matrix.inputs, take));
  }
  return expert_ptr{made};
}

} // namespace towpath::detail::experts
