# Helpers for the libraries and tools that link MLIR.

option(QUANT_PEFT_PRECOMPILE_HEADERS "Precompile the common MLIR headers" ON)

# Installs QuantPeftNAME as QuantPeft::NAME, in a component of the package.
function(quant_peft_export target component)
  string(REGEX REPLACE "^QuantPeft" "" name ${target})
  set_target_properties(${target} PROPERTIES EXPORT_NAME ${name})
  install(TARGETS ${target} EXPORT QuantPeft${component}
    INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
endfunction()

add_library(QuantPeftXXHash INTERFACE)
target_include_directories(QuantPeftXXHash SYSTEM INTERFACE $<BUILD_INTERFACE:${XXHASH_INCLUDE_DIR}>)
target_compile_definitions(QuantPeftXXHash INTERFACE $<BUILD_INTERFACE:XXH_INLINE_ALL>)
quant_peft_export(QuantPeftXXHash Compiler)

# The flags that the precompiled header and all of its users must share.
add_library(QuantPeftMLIR INTERFACE)
target_link_libraries(QuantPeftMLIR INTERFACE MLIR LLVM)
target_compile_features(QuantPeftMLIR INTERFACE cxx_std_20)
target_compile_options(QuantPeftMLIR INTERFACE
  $<BUILD_INTERFACE:$<$<COMPILE_LANGUAGE:CXX>:-fno-exceptions>>
  $<$<AND:$<COMPILE_LANGUAGE:CXX>,$<NOT:$<BOOL:${LLVM_ENABLE_RTTI}>>>:-fno-rtti>
  # ccache can reuse only a precompiled header that has no timestamp.
  "$<BUILD_INTERFACE:$<$<CXX_COMPILER_ID:Clang>:SHELL:-Xclang -fno-pch-timestamp>>")
quant_peft_export(QuantPeftMLIR Compiler)

if(QUANT_PEFT_PRECOMPILE_HEADERS)
  file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/Precompiled.cpp CONTENT "")
  add_library(QuantPeftPrecompiled OBJECT ${PROJECT_BINARY_DIR}/Precompiled.cpp)
  target_link_libraries(QuantPeftPrecompiled PRIVATE QuantPeftMLIR)
  target_precompile_headers(QuantPeftPrecompiled PRIVATE
    <mlir/Dialect/Func/IR/FuncOps.h>
    <mlir/Dialect/LLVMIR/LLVMDialect.h>
    <mlir/Dialect/Linalg/IR/Linalg.h>
    <mlir/Dialect/Math/IR/Math.h>
    <mlir/Dialect/SCF/IR/SCF.h>
    <mlir/Dialect/Vector/IR/VectorOps.h>
    <mlir/Pass/PassManager.h>)
endif()

# quant_peft_library(NAME sources... [LINK libraries...])
function(quant_peft_library name)
  cmake_parse_arguments(ARG "" "" "LINK" ${ARGN})
  add_library(${name} STATIC ${ARG_UNPARSED_ARGUMENTS})
  add_dependencies(${name} QuantPeftIncGen)
  target_link_libraries(${name} PUBLIC QuantPeftMLIR ${ARG_LINK})
  quant_peft_export(${name} Compiler)
  if(QUANT_PEFT_PRECOMPILE_HEADERS)
    target_precompile_headers(${name} REUSE_FROM QuantPeftPrecompiled)
  endif()
endfunction()

# Lets the sources of `target` include the file `input` as a string literal.
function(quant_peft_embed_text target input output)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${input})
  file(READ ${input} text)
  file(CONFIGURE OUTPUT ${output} CONTENT "R\"text(@text@)text\"" @ONLY)
  target_include_directories(${target} PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
endfunction()

# quant_peft_tablegen(input.td output.inc flags...)
macro(quant_peft_tablegen input output)
  get_filename_component(directory ${output} DIRECTORY)
  file(MAKE_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/${directory})
  set(LLVM_TARGET_DEFINITIONS ${input})
  mlir_tablegen(${output} ${ARGN})
endmacro()

# Generates stem.h.inc and stem.cpp.inc with -gen-KIND-decls and -gen-KIND-defs.
macro(quant_peft_tablegen_pair input stem kind)
  quant_peft_tablegen(${input} ${stem}.h.inc -gen-${kind}-decls ${ARGN})
  quant_peft_tablegen(${input} ${stem}.cpp.inc -gen-${kind}-defs ${ARGN})
endmacro()
