# The initial cache of a wheel's build, with the tools and flags of utils/build where they exist.

set(llvm /usr/lib/llvm-22)
if(DEFINED ENV{QUANT_PEFT_LLVM})
  set(llvm $ENV{QUANT_PEFT_LLVM})
endif()
set(MLIR_ROOT ${llvm} CACHE PATH "")
set(CMAKE_CXX_FLAGS_RELEASE -O2 CACHE STRING "")

if(EXISTS ${llvm}/bin/clang++)
  set(CMAKE_C_COMPILER ${llvm}/bin/clang CACHE FILEPATH "")
  set(CMAKE_CXX_COMPILER ${llvm}/bin/clang++ CACHE FILEPATH "")
  set(CMAKE_EXE_LINKER_FLAGS -fuse-ld=lld CACHE STRING "")
endif()

find_program(ccache ccache NO_CACHE)
if(ccache)
  cmake_path(GET CMAKE_CURRENT_LIST_DIR PARENT_PATH root)
  set(CMAKE_CXX_COMPILER_LAUNCHER env CCACHE_BASEDIR=${root} CCACHE_NOHASHDIR=1
    CCACHE_SLOPPINESS=pch_defines,time_macros,include_file_mtime,include_file_ctime ${ccache}
    CACHE STRING "")
endif()
