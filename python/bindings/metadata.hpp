#pragma once

#include <towpath/python/bindings/common.hpp>

namespace towpath::python {

/// A put's metadata as users get it.
nb::dict describe(const relay_metadata& metadata);

/// Reads that back, and refuses it if a field was altered.
relay_metadata metadata_from(nb::handle given);

} // namespace towpath::python
