#pragma once

#include "../../cli/scratch_folder.hpp"

namespace towpath::test {

using temporary_folder = cli::scratch_folder;

} // namespace towpath::test
