cmake_minimum_required(VERSION 3.18)
project(ppfkit LANGUAGES CXX)

option(PPFKIT_WERROR "Treat compiler warnings as errors" OFF)
option(PPFKIT_SANITIZE "Build with the address and undefined-behaviour sanitizers" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

include_directories(csrc)
add_compile_options(-Wall -Wextra -Wshadow -fno-math-errno)
if(PPFKIT_WERROR)
  add_compile_options(-Werror)
endif()
if(PPFKIT_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -g1)
  add_link_options(-fsanitize=address,undefined)
endif()

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
# NO_EXTRAS: link-time optimisation could move code between instruction sets.
pybind11_add_module(_native NO_EXTRAS
  csrc/module.cpp csrc/flow/bindings.cpp csrc/head/bindings.cpp csrc/dispatch.cpp)
set_target_properties(_native PROPERTIES UNITY_BUILD ON)  # so that pybind11 is compiled once

# Compiles the simd/ directories for one instruction set. Further arguments are compiler flags.
function(add_kernels isa)
  add_library(kernels_${isa} OBJECT csrc/flow/simd/kernels.cpp csrc/head/simd/kernels.cpp)
  target_compile_definitions(kernels_${isa} PRIVATE PPFKIT_ISA=${isa})
  target_compile_options(kernels_${isa} PRIVATE -ffp-contract=fast ${ARGN})
  target_link_libraries(_native PRIVATE kernels_${isa})
endfunction()

add_kernels(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_kernels(avx2 -mavx2 -mfma)
  add_kernels(avx512 -mavx512f -mavx512dq -mfma)
endif()

# On Linux this resolves to the runtime that torch has loaded. On macOS it would be a second one.
if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  find_package(OpenMP)
  if(NOT OpenMP_CXX_FOUND)
    message(FATAL_ERROR "ppfkit needs OpenMP. GCC has it; for Clang, install libomp-dev.")
  endif()
  target_link_libraries(_native PRIVATE OpenMP::OpenMP_CXX)
endif()
