#include <towpath/experts/checkpoint/gguf_header.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/text.hpp>
#include <towpath/core/units.hpp>
#include <towpath/core/wire.hpp>

#include <algorithm>
#include <array>
#include <bit>

namespace towpath::detail::experts {
namespace {

// The largest tokenizers take a tenth of this.
constexpr std::uint64_t max_header_bytes = 256 * mib;
constexpr std::uint64_t max_entries = 1U << 17U;
constexpr std::uint64_t max_kept_text = 1024;
constexpr std::uint64_t max_kept_numbers = 4096;
constexpr std::uint32_t max_axes = 4;

/// By their numbers. The gaps are types that GGML has dropped.
constexpr std::array<std::string_view, 44> tensor_types{
    "F32",     "F16",   "Q4_0",   "Q4_1",  "",      "",       "Q5_0", "Q5_1",    "Q8_0",
    "Q8_1",    "Q2_K",  "Q3_K",   "Q4_K",  "Q5_K",  "Q6_K",   "Q8_K", "IQ2_XXS", "IQ2_XS",
    "IQ3_XXS", "IQ1_S", "IQ4_NL", "IQ3_S", "IQ2_S", "IQ4_XS", "I8",   "I16",     "I32",
    "I64",     "F64",   "IQ1_M",  "BF16",  "",      "",       "",     "TQ1_0",   "TQ2_0",
    "",        "",      "",       "MXFP4", "NVFP4", "Q1_0",   "Q2_0", "F8_E4M3"};

enum class value_type : std::uint32_t {
  u8,
  i8,
  u16,
  i16,
  u32,
  i32,
  f32,
  boolean,
  text,
  list,
  u64,
  i64,
  f64
};

/// Reads a file from its start, through a buffer. After a failure it gives zeros.
class cursor {
public:
  explicit cursor(const checkpoint_file& file) : file_(file) {}

  const status& state() const { return state_; }
  std::uint64_t position() const { return position_; }

  void refuse(std::string problem) {
    if (state_)
      state_ = error{errc::invalid_argument, std::move(problem)};
  }

  /// Whether so many more items of that size can be in the header.
  bool has(std::uint64_t count, std::uint64_t size = 1) {
    if (count > (file_.size - position_) / size)
      refuse("the file is truncated within its header");
    else if (count > (max_header_bytes - position_) / size)
      refuse("its header is over the limit of " + format_size(max_header_bytes));
    return static_cast<bool>(state_);
  }

  void skip(std::uint64_t count, std::uint64_t size = 1) {
    position_ += has(count, size) ? count * size : 0;
  }

  template <class T>
  T take() {
    T value{};
    fill(std::as_writable_bytes(std::span{&value, 1}));
    return value;
  }

  /// Empty if it is longer than `longest`.
  std::string take_text(std::uint64_t longest = max_kept_text) {
    const auto length = take<std::uint64_t>();
    std::string text(length <= longest ? length : 0, '\0');
    fill(std::as_writable_bytes(std::span{text}));
    skip(length - text.size());
    return text;
  }

private:
  void fill(std::span<std::byte> into) {
    if (into.empty() || !has(into.size()))
      return;
    if (position_ + into.size() > start_ + buffer_.size()) {
      start_ = position_;
      buffer_.resize(std::min<std::uint64_t>(256 * kib, file_.size - start_));
      state_ = file_.read(start_, buffer_);
    }
    std::copy_n(&buffer_[position_ - start_], into.size(), into.begin());
    position_ += into.size();
  }

  const checkpoint_file& file_;
  status state_;
  std::uint64_t position_ = 0;
  std::uint64_t start_ = 0;
  byte_buffer buffer_;
};

template <class T>
std::vector<double> take_all(cursor& in, std::uint64_t count) {
  std::vector<double> numbers(count <= max_kept_numbers ? count : 0);
  std::ranges::generate(numbers, [&in] { return static_cast<double>(in.take<T>()); });
  in.skip(count - numbers.size(), sizeof(T));
  return numbers;
}

std::vector<double> take_numbers(cursor& in, value_type type, std::uint64_t count) {
  switch (type) {
  case value_type::u8:
  case value_type::boolean:
    return take_all<std::uint8_t>(in, count);
  case value_type::i8:
    return take_all<std::int8_t>(in, count);
  case value_type::u16:
    return take_all<std::uint16_t>(in, count);
  case value_type::i16:
    return take_all<std::int16_t>(in, count);
  case value_type::u32:
    return take_all<std::uint32_t>(in, count);
  case value_type::i32:
    return take_all<std::int32_t>(in, count);
  case value_type::u64:
    return take_all<std::uint64_t>(in, count);
  case value_type::i64:
    return take_all<std::int64_t>(in, count);
  case value_type::f32:
    return take_all<float>(in, count);
  case value_type::f64:
    return take_all<double>(in, count);
  default:
    in.refuse(fmt::format("its metadata has a value of the unknown type {}",
                          static_cast<std::uint32_t>(type)));
    return {};
  }
}

void take_value(cursor& in, gguf_header& into) {
  const auto key = in.take_text();
  auto type = in.take<value_type>();
  if (type == value_type::text) {
    into.texts[key] = in.take_text();
    return;
  }
  std::uint64_t count = 1;
  if (type == value_type::list) {
    type = in.take<value_type>();
    count = in.take<std::uint64_t>();
  }
  if (type != value_type::text)
    into.numbers[key] = take_numbers(in, type, count);
  for (; type == value_type::text && count != 0 && in.has(count, sizeof count); --count)
    in.take_text(0);
}

stored_tensor take_tensor(cursor& in) {
  stored_tensor tensor{in.take_text()};
  const auto axes = in.take<std::uint32_t>();
  if (axes > max_axes)
    in.refuse(fmt::format("the tensor {} has {} axes", printable(tensor.name), axes));
  while (in.state() && tensor.shape.size() < axes)
    tensor.shape.insert(tensor.shape.begin(), in.take<std::int64_t>());
  const auto type = in.take<std::uint32_t>();
  tensor.type = type < tensor_types.size() ? tensor_types[type] : "";
  if (tensor.type.empty())
    tensor.type = fmt::format("GGML's type {}", type);
  tensor.offset = in.take<std::uint64_t>();
  return tensor;
}

void check_start(cursor& in) {
  const auto start = in.take<std::array<char, 8>>();
  const std::string_view text{start.data(), start.size()};
  const auto version = std::bit_cast<std::array<std::uint32_t, 2>>(start)[1];
  if (const auto kind = kind_of_file(text); !text.starts_with("GGUF"))
    in.refuse(fmt::format("it is no GGUF file{}{}", kind.empty() ? "" : ", but ", kind));
  else if (version != 0 && version % 0x10000 == 0)
    in.refuse("it is a big-endian GGUF file, which is not supported");
  else if (version != 2 && version != 3)
    in.refuse(fmt::format("it is of GGUF's version {}, and a host takes 2 and 3", version));
}

} // namespace

result<gguf_header> gguf_header::read(const checkpoint_file& file) {
  cursor in{file};
  check_start(in);
  const auto tensor_count = in.take<std::uint64_t>();
  const auto value_count = in.take<std::uint64_t>();
  if (std::max(tensor_count, value_count) > max_entries)
    in.refuse(fmt::format("it has {} tensors and {} values, and the limit for each is {}",
                          tensor_count, value_count, max_entries));
  gguf_header header;
  for (std::uint64_t at = 0; in.state() && at < value_count; ++at)
    take_value(in, header);
  for (std::uint64_t at = 0; in.state() && at < tensor_count; ++at)
    if (const auto tensor = take_tensor(in); !header.tensors.emplace(tensor.name, tensor).second)
      in.refuse(fmt::format("it has the tensor {} twice", printable(tensor.name)));
  const auto& given = header.numbers["general.alignment"];
  const auto wanted = given.empty() ? 32 : given[0];
  const auto alignment =
      wanted >= 1 && wanted <= static_cast<double>(gib) ? static_cast<std::uint64_t>(wanted) : 0;
  if (!std::has_single_bit(alignment))
    in.refuse("its general.alignment is no power of two");
  if (!in.state())
    return about(file.name, in.state().error());
  const auto shared = std::make_shared<const checkpoint_file>(file);
  for (auto& [name, tensor] : header.tensors) {
    tensor.file = shared;
    tensor.offset = std::min(
        round_up(in.position(), alignment) + std::min(tensor.offset, file.size), file.size);
    tensor.bytes = file.size - tensor.offset;
  }
  return header;
}

} // namespace towpath::detail::experts
