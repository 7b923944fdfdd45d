# What passes and generators ask of a target, and so lies below them.
quant_peft_library(QuantPeftTargetInfo
  TargetInfo.cpp
  Cpu/CpuChip.cpp
  Cuda/CudaChip.cpp
  Cpu/CpuInfo.cpp
  Cuda/CudaInfo.cpp
  Tiled/TiledInfo.cpp
  LINK QuantPeftBuilders QuantPeftTiledDialect)
target_include_directories(QuantPeftTargetInfo PRIVATE .)

# The back ends, which choose passes and write files.
quant_peft_library(QuantPeftTarget
  Backend.cpp
  LLVMCompiler.cpp
  ObjectCache.cpp
  QpfWriter.cpp
  WorkEstimate.cpp
  Cpu/CpuBackend.cpp
  Cpu/CpuSerializer.cpp
  Cpu/MachineCode.cpp
  Cuda/CudaBackend.cpp
  Cuda/DeviceCode.cpp
  Tiled/TiledBackend.cpp
  Tiled/Pallas/Globals.cpp
  Tiled/Pallas/GridCall.cpp
  Tiled/Pallas/GridKernel.cpp
  Tiled/Pallas/IndexRanges.cpp
  Tiled/Pallas/ModulePrinter.cpp
  Tiled/Pallas/PythonWriter.cpp
  Tiled/Pallas/ScalarPrinter.cpp
  LINK
  QuantPeftExecToNVVM
  QuantPeftTiledToLLVM
  QuantPeftToExec
  QuantPeftToTiled
  QuantPeftTransforms)
target_link_libraries(QuantPeftTarget PUBLIC QuantPeftXXHash lldELF lldCommon)
quant_peft_embed_text(QuantPeftTarget Tiled/Pallas/prelude.py PallasPrelude.inc)
target_include_directories(QuantPeftTarget PRIVATE .)

# These files set LLVM up, so a change to one must void the object cache.
foreach(source LLVMCompiler.cpp Cpu/CpuChip.cpp Cuda/DeviceCode.cpp)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${source})
  file(SHA256 ${CMAKE_CURRENT_SOURCE_DIR}/${source} digest)
  string(APPEND digests ${digest})
endforeach()
file(CONFIGURE OUTPUT LLVMSettings.inc CONTENT "\"@digests@\"" @ONLY)
