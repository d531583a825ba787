#include <towpath/python/bindings/common.hpp>

#include <towpath/core/copy/byte_stream.hpp>
#include <towpath/core/copy/overlap.hpp>
#include <towpath/core/fail.hpp>
#include <towpath/core/gpu/port.hpp>

#include <algorithm>
#include <array>

#include <sys/mman.h>

namespace towpath::python {
namespace {

using code = nb::dlpack::dtype_code;

constexpr std::array<std::pair<dtype, code>, 26> codes{{
    {dtype::f32, code::Float},
    {dtype::f16, code::Float},
    {dtype::f64, code::Float},
    {dtype::bf16, code::Bfloat},
    {dtype::f8_e4m3, code::Float8_E4M3FN},
    {dtype::f8_e5m2, code::Float8_E5M2},
    {dtype::f8_e4m3fnuz, code::Float8_E4M3FNUZ},
    {dtype::f8_e5m2fnuz, code::Float8_E5M2FNUZ},
    {dtype::f8_e8m0, code::Float8_E8M0FNU},
    {dtype::f8_e3m4, code::Float8_E3M4},
    {dtype::f8_e4m3_ieee, code::Float8_E4M3},
    {dtype::f8_e4m3b11fnuz, code::Float8_E4M3B11FNUZ},
    {dtype::f4_e2m1_x2, code::Float4_E2M1FN},
    {dtype::i8, code::Int},
    {dtype::i16, code::Int},
    {dtype::i32, code::Int},
    {dtype::i64, code::Int},
    {dtype::u8, code::UInt},
    {dtype::u16, code::UInt},
    {dtype::u32, code::UInt},
    {dtype::u64, code::UInt},
    {dtype::boolean, code::Bool},
    {dtype::bcomplex32, code::Bcomplex},
    {dtype::complex32, code::Complex},
    {dtype::complex64, code::Complex},
    {dtype::complex128, code::Complex},
}};

/// What DLPack has no code for passes as unsigned integers of its size.
nb::dlpack::dtype to_dlpack(dtype type) {
  const auto* found = std::ranges::find(codes, type, &std::pair<dtype, code>::first);
  const std::uint16_t lanes = type == dtype::f4_e2m1_x2 ? 2 : 1;
  return {static_cast<std::uint8_t>(found != codes.end() ? found->second : code::UInt),
          static_cast<std::uint8_t>(size_of(type) * 8 / lanes), lanes};
}

result<dtype> from_dlpack(nb::dlpack::dtype given) {
  for (const auto& [type, unused] : codes)
    if (to_dlpack(type) == given)
      return type;
  return fail(
      errc::invalid_argument,
      "the tensor's dtype (DLPack code {}, {} bits, {} lanes) is not supported; view it as bytes",
      given.code, given.bits, given.lanes);
}

/// `true_type` names a dtype that the object had to pass off as integers.
tensor import_tensor(nb::handle object, bool writable,
                     const std::optional<std::string>& true_type) {
  tensor made;
  nb::ndarray<> for_writing;
  if (writable && nb::try_cast(object, for_writing, false))
    made.imported = nb::ndarray<nb::ro>{for_writing};
  else if (!nb::try_cast(object, made.imported, false))
    throw raised{fail(errc::invalid_argument,
                      "a {} is no tensor that DLPack or the buffer protocol can pass",
                      nb::inst_name(object).c_str())};
  else if (writable)
    throw raised{fail(errc::invalid_argument, "the destination is read-only")};
  const auto& array = made.imported;
  const auto place = array.device_type();
  const bool on_cpu = place == nb::device::cpu::value || place == nb::device::cuda_host::value;
  if (!on_cpu && place != nb::device::cuda::value)
    throw raised{fail(errc::invalid_argument,
                      "the tensor is on DLPack device type {}, not on the CPU or CUDA", place)};
  made.view = {const_cast<void*>(array.data()),
               unwrap(true_type ? parse_dtype(*true_type) : from_dlpack(array.dtype())),
               {array.shape_ptr(), array.shape_ptr() + array.ndim()},
               {array.stride_ptr(), array.stride_ptr() + array.ndim()},
               on_cpu ? device_id{} : device_id{device_kind::cuda, array.device_id()}};
  return made;
}

/// `capsule` is from `__dlpack__(stream=stream)`, and can be taken only once.
tensor import_gpu_tensor(nb::handle capsule, std::uintptr_t stream,
                         const std::optional<std::string>& true_type) {
  auto made = import_tensor(capsule, false, true_type);
  made.view.stream = stream;
  return made;
}

/// The addresses of the first byte and after the last. None for a tensor with no elements.
std::optional<std::pair<std::uintptr_t, std::uintptr_t>> range_of(const tensor_view& view) {
  unwrap(view.validate());
  if (view.elements() == 0)
    return std::nullopt;
  const auto address = reinterpret_cast<std::uintptr_t>(view.data);
  const auto [lowest, highest] = reach_of(view);
  return std::pair{address + lowest, address + highest};
}

/// For exporters that we know nothing about. A wrapper with no storage gives its offset from null.
void check_mapped(const tensor& self) {
  const auto is_mapped = [](std::uintptr_t address) {
    const auto page = static_cast<std::uintptr_t>(::sysconf(_SC_PAGESIZE));
    // NOLINTNEXTLINE(performance-no-int-to-ptr): only the kernel follows it.
    return ::msync(reinterpret_cast<void*>(address / page * page), 1, MS_ASYNC) == 0 ||
           errno != ENOMEM;
  };
  if (const auto range = range_of(self.view);
      range && self.view.device.kind == device_kind::cpu &&
      !(is_mapped(range->first) && is_mapped(range->second - 1)))
    throw raised{fail(errc::invalid_argument,
                      "it has no memory at the address that it exports; pass a plain tensor")};
}

/// Views each entry along the first axis as one state of `bytes`, or the whole tensor if it is no
/// pool. The result is [states, 1, size] in `type_name`, since a model's tensors have one dtype.
tensor view_as_states(const tensor& given, const std::string& type_name, std::int64_t bytes,
                      bool is_pool) {
  const auto& view = given.view;
  unwrap(view.validate());
  if (is_pool && view.shape.empty())
    throw raised{fail(errc::invalid_argument, "a pool needs a first axis that counts its states")};
  const auto own_element = static_cast<std::int64_t>(size_of(view.type));
  std::int64_t elements = 1;
  for (auto axis = view.shape.size(); axis-- > (is_pool ? 1U : 0U); elements *= view.shape[axis])
    if (view.shape[axis] > 1 && view.strides[axis] != elements)
      throw raised{fail(errc::invalid_argument,
                        "a state must be contiguous, but the shape {} has the strides {}",
                        format_shape(view.shape), format_shape(view.strides))};
  if (elements * own_element != bytes)
    throw raised{fail(errc::invalid_argument, "a state of {} {} has {} bytes, but its size is {}",
                      to_string(view.type), format_shape(view.shape), elements * own_element,
                      bytes)};
  const auto type = unwrap(parse_dtype(type_name));
  const auto element = static_cast<std::int64_t>(size_of(type));
  const auto count = is_pool ? view.shape[0] : 1;
  const auto step = count > 1 ? view.strides[0] * own_element : bytes;
  if (step % element != 0 || reinterpret_cast<std::uintptr_t>(view.data) % size_of(type) != 0)
    throw raised{fail(errc::invalid_argument,
                      "each state must start at a multiple of {} bytes, the size of {}", element,
                      to_string(type))};
  auto made = given;
  made.view.type = type;
  made.view.shape = {count, 1, bytes / element};
  made.view.strides = {step / element, bytes / element, 1};
  return made;
}

std::uintptr_t intake_stream(int index) {
  return unwrap(without_gil([index]() -> result<std::uintptr_t> {
    TOWPATH_TRY(way, gpu::open({device_kind::cuda, index}));
    return way->intake_stream();
  }));
}

template <class... Traits>
nb::object export_as(const tensor_view& view, nb::handle owner) {
  const std::vector<std::size_t> shape(view.shape.begin(), view.shape.end());
  return nb::cast(nb::ndarray<nb::array_api, Traits...>{
      view.data, shape.size(), shape.data(), owner, view.strides.data(), to_dlpack(view.type)});
}

} // namespace

std::vector<tensor_view> views_of(const std::vector<const tensor*>& tensors) {
  std::vector<tensor_view> views;
  views.reserve(tensors.size());
  for (const auto* each : tensors)
    views.push_back(each != nullptr ? each->view : tensor_view{});
  return views;
}

std::vector<tensor_view> views_of(const std::vector<tensor>& tensors) {
  std::vector<tensor_view> views;
  views.reserve(tensors.size());
  for (const auto& each : tensors)
    views.push_back(each.view);
  return views;
}

std::uint64_t rough_bytes(const std::vector<tensor>& tensors) {
  std::uint64_t total = 0;
  for (const auto& each : tensors) {
    std::uint64_t bytes = size_of(each.view.type);
    for (const auto size : each.view.shape)
      bytes *= static_cast<std::uint64_t>(size);
    total += bytes;
  }
  return total;
}

void hold_storage(tensor& self, nb::object storage, std::uintptr_t address, std::uint64_t size) {
  const auto& view = self.view;
  if (address == 0 && view.elements() != 0)
    throw raised{fail(errc::invalid_argument,
                      "its shape is {}, but its storage has no memory, as after FSDP has freed it",
                      format_shape(view.shape))};
  if (const auto range = range_of(view);
      range && (range->first < address || range->second > address + size))
    throw raised{fail(errc::invalid_argument,
                      "its storage has been resized to {} bytes, which is too few for {} {}", size,
                      to_string(view.type), format_shape(view.shape))};
  self.storage = std::move(storage);
}

status check_views_apart(std::span<const tensor_view> written, std::span<const tensor_view> read) {
  for (const auto side : {written, read})
    for (const auto& each : side)
      TOWPATH_CHECK(each.validate());
  return check_apart(written, read);
}

nb::object export_tensor(const tensor_view& view, const std::shared_ptr<void>& lease,
                         bool writable) {
  const nb::capsule owner{new process_bound<void>{lease}, [](void* held) noexcept {
                            delete static_cast<process_bound<void>*>(held);
                          }};
  return writable ? export_as<>(view, owner) : export_as<nb::ro>(view, owner);
}

void bind_tensor(nb::module_& module) {
  nb::class_<tensor>{module, "Tensor"}
      .def_prop_ro("nbytes",
                   [](const tensor& self) {
                     unwrap(self.view.validate());
                     return self.view.bytes();
                   })
      .def("hold_storage", hold_storage)
      .def("check_mapped", check_mapped);
  module.def("check_apart", [](const std::vector<const tensor*>& destinations) {
    unwrap(check_views_apart(views_of(destinations), {}));
  });
  module.def("import_tensor", import_tensor, nb::arg().none(), nb::arg(), nb::arg().none());
  module.def("import_gpu_tensor", import_gpu_tensor, nb::arg(), nb::arg(), nb::arg().none());
  module.def("view_as_states", view_as_states);
  module.def("dtype_size",
             [](const std::string& name) { return size_of(unwrap(parse_dtype(name))); });
  module.def("intake_stream", intake_stream);
}

} // namespace towpath::python
