quant_peft_library(QuantPeftTarget
  Backend.cpp
  CpuTarget.cpp
  CudaTarget.cpp
  DeviceCode.cpp
  MachineCode.cpp
  QpfWriter.cpp
  WorkEstimate.cpp
  LINK QuantPeftWeights QuantPeftXXHash lldELF lldCommon)
quant_peft_embed_text(QuantPeftTarget CudaTiles.txt CudaTiles.inc)

quant_peft_library(QuantPeftPallas
  Pallas/GridPrinter.cpp
  Pallas/IndexRanges.cpp
  Pallas/ModulePrinter.cpp
  Pallas/PythonWriter.cpp
  Pallas/ScalarPrinter.cpp
  LINK QuantPeftKernelEmission)
quant_peft_embed_text(QuantPeftPallas Pallas/prelude.py PallasPrelude.inc)
