#pragma once

// Programs that were written for release 0.1 include this path.
#include <towpath/relay/relay_options.hpp>
