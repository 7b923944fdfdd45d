quant_peft_library(QuantPeftTarget
  Backend.cpp
  CpuTarget.cpp
  CudaTarget.cpp
  DeviceCode.cpp
  MachineCode.cpp
  QpfWriter.cpp
  LINK QuantPeftWeights QuantPeftXXHash lldELF lldCommon)

# The table of tiles, as a string literal.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS CudaTiles.txt)
file(READ CudaTiles.txt tiles)
file(CONFIGURE OUTPUT CudaTiles.inc CONTENT "R\"tiles(@tiles@)tiles\"" @ONLY)
target_include_directories(QuantPeftTarget PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
