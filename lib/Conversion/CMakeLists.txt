quant_peft_library(QuantPeftStablehloToLinalg
  StablehloToLinalg/Elementwise.cpp
  StablehloToLinalg/Rearranging.cpp
  StablehloToLinalg/Reducing.cpp
  StablehloToLinalg/Slicing.cpp
  StablehloToLinalg/SourceOp.cpp
  StablehloToLinalg/SpecialFunctions.cpp
  StablehloToLinalg/StablehloToLinalg.cpp
  LINK QuantPeftBuilders)

quant_peft_library(QuantPeftToLinalg
  QuantPeftToLinalg/QuantPeftToLinalg.cpp
  QuantPeftToLinalg/Quantization.cpp
  LINK QuantPeftBuilders QuantPeftExecDialect)

quant_peft_library(QuantPeftExecToLLVM
  ExecToLLVM/ElementEmitter.cpp
  ExecToLLVM/ExpandMath.cpp
  ExecToLLVM/GenerateCode.cpp
  ExecToLLVM/IntegerDot.cpp
  ExecToLLVM/KernelBuilder.cpp
  ExecToLLVM/LaneIndex.cpp
  ExecToLLVM/LoopGenerator.cpp
  ExecToLLVM/MatmulGenerator.cpp
  ExecToLLVM/PanelReader.cpp
  ExecToLLVM/StructuredOps.cpp
  ExecToLLVM/TileKernel.cpp
  ExecToLLVM/TileRowsGenerator.cpp
  LINK QuantPeftTarget QuantPeftTransforms)
