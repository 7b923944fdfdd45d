quant_peft_library(QuantPeftTarget
  CpuTarget.cpp
  MachineCode.cpp
  QpfWriter.cpp
  LINK QuantPeftWeights QuantPeftXXHash lldELF lldCommon)
