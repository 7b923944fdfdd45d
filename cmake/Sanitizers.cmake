# Builds everything with ASan and UBSan.

option(QUANT_PEFT_SANITIZE "Build with ASan and UBSan" OFF)

if(QUANT_PEFT_SANITIZE)
  # The runtime is shared, so that a host without it can load the plugin.
  execute_process(COMMAND ${CMAKE_CXX_COMPILER} -print-runtime-dir
    OUTPUT_VARIABLE runtime_folder OUTPUT_STRIP_TRAILING_WHITESPACE)
  file(GLOB QUANT_PEFT_ASAN_LIBRARY ${runtime_folder}/libclang_rt.asan.so
    ${runtime_folder}/libclang_rt.asan-${CMAKE_SYSTEM_PROCESSOR}.so)
  list(APPEND CMAKE_BUILD_RPATH ${runtime_folder})
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined -shared-libsan -fuse-ld=lld)
endif()
