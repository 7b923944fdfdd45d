# A project of someone else's, built against an installed quant-peft:
#   cmake -S examples/host -B DIR -DCMAKE_PREFIX_PATH=PREFIX && cmake --build DIR
cmake_minimum_required(VERSION 3.20)
project(host LANGUAGES C CXX)

option(WITH_COMPILER "Also build the programs that need MLIR" ON)

find_package(QuantPeft 0.1 REQUIRED COMPONENTS Runtime)
foreach(program generate run-model)
  add_executable(${program} ${program}.c)
  target_link_libraries(${program} PRIVATE QuantPeft::Runtime)
endforeach()

if(WITH_COMPILER)
  find_package(QuantPeft 0.1 REQUIRED COMPONENTS Compiler)
  add_executable(host-compiler host-compiler.cpp)
  target_link_libraries(host-compiler PRIVATE QuantPeft::Transforms QuantPeft::ToLinalg)

  add_executable(gradient-rule gradient-rule.cpp)
  target_link_libraries(gradient-rule PRIVATE QuantPeft::Transforms)

  add_executable(kernel-op EXCLUDE_FROM_ALL kernel-op.cpp)
  target_link_libraries(kernel-op PRIVATE QuantPeft::Pipelines)

  # MLIR's own C API is not in libMLIR, and its CMake target would link MLIR a second time.
  add_executable(compile-model compile-model.c)
  target_link_libraries(compile-model PRIVATE QuantPeft::CAPI $<TARGET_FILE:MLIRCAPIIR>)
endif()
