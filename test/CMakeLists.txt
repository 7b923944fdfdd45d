configure_file(lit.site.cfg.py.in lit.site.cfg.py @ONLY)

add_library(QuantPeftEmulator MODULE
  emulator/Arithmetic.cpp
  emulator/Asynchronous.cpp
  emulator/Collectives.cpp
  emulator/Driver.cpp
  emulator/Machine.cpp
  emulator/Memory.cpp
  emulator/MlirWrappers.cpp
  emulator/Ptx.cpp
  emulator/Types.cpp)
target_compile_options(QuantPeftEmulator PRIVATE -frounding-math)
set_target_properties(QuantPeftEmulator PROPERTIES
  CXX_VISIBILITY_PRESET hidden LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

add_executable(quant-peft-capi-test CAPI/dialect.c)
target_link_libraries(quant-peft-capi-test PRIVATE QuantPeftCAPI $<TARGET_FILE:MLIRCAPIIR>)

add_executable(host-kernel-op ../examples/host/kernel-op.cpp)
target_link_libraries(host-kernel-op PRIVATE QuantPeftPipelines)
set_target_properties(host-kernel-op PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

# utils/sanitize builds the rest.
add_executable(count-cpus Support/CountCpus.cpp)
target_link_libraries(count-cpus PRIVATE QuantPeftSupport)
set_target_properties(count-cpus PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

add_executable(thread-pool-stress EXCLUDE_FROM_ALL
  stress/ThreadPoolStress.cpp ../runtime/Interruption.cpp ../runtime/ThreadPool.cpp)
target_compile_options(thread-pool-stress PRIVATE -fsanitize=thread -gline-tables-only)
target_link_options(thread-pool-stress PRIVATE -fsanitize=thread)

foreach(name Einsum Qpf Safetensors Scheme Stablehlo)
  string(TOLOWER fuzz-${name} fuzzer)
  add_executable(${fuzzer} EXCLUDE_FROM_ALL fuzz/${name}Fuzzer.cpp)
  target_link_options(${fuzzer} PRIVATE -fsanitize=fuzzer)
endforeach()
target_link_libraries(fuzz-einsum PRIVATE QuantPeftDialect)
target_link_libraries(fuzz-qpf PRIVATE QuantPeftRuntime QuantPeftSupport QuantPeftXXHash)
target_link_libraries(fuzz-safetensors PRIVATE QuantPeftSupport)
target_link_libraries(fuzz-scheme PRIVATE QuantPeftDialect)
target_link_libraries(fuzz-stablehlo PRIVATE QuantPeftStablehloReader QuantPeftStablehloToLinalg)
target_compile_definitions(fuzz-qpf PRIVATE SAMPLE_PATH="${CMAKE_CURRENT_SOURCE_DIR}/compat/version-5.qpf")
if(QUANT_PEFT_SANITIZE)
  foreach(library Dialect Runtime StablehloReader StablehloToLinalg Support)
    target_compile_options(QuantPeft${library} PRIVATE
      -fsanitize-coverage=inline-8bit-counters,pc-table,trace-cmp)
  endforeach()
  # The JSON parser is too slow to fuzz without.
  target_compile_options(QuantPeftSupport PRIVATE -O1)
endif()

set(number 0)
foreach(name min2 block3 block4 table4 table5 block6 free7 min8 wide9 int4)
  add_library(plugin-${name} MODULE plugins/TestFormats.cpp)
  target_compile_definitions(plugin-${name} PRIVATE TEST_FORMAT=${number})
  target_link_libraries(plugin-${name} PRIVATE QuantPeftFormatHeaders)
  set_target_properties(plugin-${name} PROPERTIES
    OUTPUT_NAME ${name} LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/plugins)
  math(EXPR number "${number} + 1")
endforeach()
