cmake_minimum_required(VERSION 3.26)
project(jax_splitk LANGUAGES CXX)

# Each setting is a CMake variable whose default is the environment variable of the same name. See docs/install.md.
macro(setting name default)
  if(NOT DEFINED ${name})
    set(${name} "$ENV{${name}}")
  endif()
  if("${${name}}" STREQUAL "")
    set(${name} "${default}")
  endif()
endmacro()
string(COMPARE NOTEQUAL "${CMAKE_SYSTEM_NAME}" Linux not_linux)
setting(JAX_SPLITK_CPU_ONLY ${not_linux})
setting(JAX_SPLITK_CUDA_ARCHITECTURES "90a-real;80-real;80-virtual")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# Otherwise a static variable in a template is shared with every other library that has one of the same name.
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
# The bits of a result must not depend on where a compiler chooses to fuse a multiplication and an addition.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off;-Wall;-Wextra>")

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module OPTIONAL_COMPONENTS Development.SABIModule)

# The result is empty if the script fails.
function(ask_python result script)
  execute_process(COMMAND "${Python_EXECUTABLE}" -c "${script}" OUTPUT_VARIABLE output
                  OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  set(${result} "${output}" PARENT_SCOPE)
endfunction()

function(find_python_package result package)
  ask_python(folder "import importlib.util as u; print(list(u.find_spec('${package}').submodule_search_locations)[0])")
  set(${result} "${folder}" PARENT_SCOPE)
endfunction()

find_python_package(nanobind_ROOT nanobind)
find_package(nanobind CONFIG REQUIRED)

find_python_package(jaxlib jaxlib)
if(NOT EXISTS "${jaxlib}/include/xla/ffi/api/ffi.h")
  message(FATAL_ERROR "The build needs XLA's FFI headers: install jaxlib for ${Python_EXECUTABLE}.")
endif()
ask_python(jaxlib_version "import importlib.metadata as m; print(m.version('jaxlib'))")
message(STATUS "Building for jaxlib ${jaxlib_version} and later")

# What every module holds: checking, decoding and planning.
file(GLOB shared_sources CONFIGURE_DEPENDS ffi/layout/*.cc ffi/call/*.cc ffi/planner/*.cc)
add_library(shared STATIC ${shared_sources})
target_include_directories(shared PUBLIC "${PROJECT_SOURCE_DIR}")
target_include_directories(shared SYSTEM PUBLIC "${jaxlib}/include")

function(add_module name)
  nanobind_add_module(${name} STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS NB_DOMAIN jax_splitk ${ARGN})
  target_link_libraries(${name} PRIVATE shared)
  install(TARGETS ${name} LIBRARY DESTINATION jax_splitk)
endfunction()

add_module(_planner ffi/python/planner_module.cc)
target_compile_definitions(_planner PRIVATE SPLITK_JAXLIB_VERSION="${jaxlib_version}")

file(GLOB cpu_sources CONFIGURE_DEPENDS ffi/cpu/*.cc)
add_module(_cpu ffi/python/cpu_module.cc ${cpu_sources})
# Nothing reads the floating-point status flags, and keeping them exact stops GCC from vectorising the f16 conversion.
set_source_files_properties(ffi/cpu/tile.cc PROPERTIES COMPILE_OPTIONS -fno-trapping-math)

if(JAX_SPLITK_CPU_ONLY)
  return()
endif()

# The compiler that the user names comes first, then NVIDIA's wheels, then whichever toolkit CMake finds.
find_python_package(cuda_wheels nvidia.cu13)
if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX} AND EXISTS "${cuda_wheels}/bin/nvcc")
  set(CMAKE_CUDA_COMPILER "${cuda_wheels}/bin/nvcc")
endif()
if(CMAKE_CUDA_COMPILER STREQUAL "${cuda_wheels}/bin/nvcc")
  # The wheels keep their libraries in lib, where their nvcc does not look.
  set(CMAKE_CUDA_FLAGS_INIT "-L\"${cuda_wheels}/lib\"")
  link_directories("${cuda_wheels}/lib")
elseif(NOT CMAKE_CUDA_COMPILER)
  include(CheckLanguage)
  check_language(CUDA)
  if(NOT CMAKE_CUDA_COMPILER)
    message(FATAL_ERROR "Found no working nvcc. Set CUDACXX to its path, or JAX_SPLITK_CPU_ONLY=1 to build without it.")
  endif()
endif()

set(CMAKE_CUDA_ARCHITECTURES ${JAX_SPLITK_CUDA_ARCHITECTURES})
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
enable_language(CUDA)
message(STATUS "Building for ${CMAKE_CUDA_ARCHITECTURES} with ${CMAKE_CUDA_COMPILER}")

file(GLOB_RECURSE cuda_sources CONFIGURE_DEPENDS ffi/cuda/*.cc ffi/cuda/*.cu)
add_module(_cuda ffi/python/cuda_module.cc ${cuda_sources})
target_include_directories(_cuda SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_compile_options(_cuda PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:-O3;-fmad=false;--expt-relaxed-constexpr;-Xfatbin=-compress-all;-Xcompiler=-ffp-contract=off>")
# The static CUDA runtime must not stand in for the one that jaxlib loads.
target_link_options(_cuda PRIVATE "LINKER:--exclude-libs,ALL")
