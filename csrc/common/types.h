// Types and constants that the flow and the head share. Vectorised code may include this header.
#pragma once

#include <cstddef>
#include <cstdint>

namespace ppfkit {

using Index = std::ptrdiff_t;

// The number of points that are processed together. It is a multiple of every vector width.
constexpr int kTileSize = 16;

}  // namespace ppfkit
