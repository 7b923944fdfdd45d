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
  QuantPeftToLinalg/Affine.cpp
  QuantPeftToLinalg/Generators.cpp
  QuantPeftToLinalg/GgmlBlocks.cpp
  QuantPeftToLinalg/Keys.cpp
  QuantPeftToLinalg/Layers.cpp
  QuantPeftToLinalg/Pruning.cpp
  QuantPeftToLinalg/QuantPeftToLinalg.cpp
  QuantPeftToLinalg/Quantization.cpp
  QuantPeftToLinalg/Samplers.cpp
  QuantPeftToLinalg/Scatter.cpp
  LINK QuantPeftBuilders QuantPeftExecDialect)

quant_peft_library(QuantPeftToExec
  QuantPeftToExec/GroupMaps.cpp
  QuantPeftToExec/NarrowAffine.cpp
  QuantPeftToExec/QuantPeftToExec.cpp
  QuantPeftToExec/RadixSelect.cpp
  LINK QuantPeftToLinalg)

quant_peft_library(QuantPeftExecToLLVM
  ExecToLLVM/AssertToReturn.cpp
  ExecToLLVM/ElementEmitter.cpp
  ExecToLLVM/ExpandMath.cpp
  ExecToLLVM/GenerateCode.cpp
  ExecToLLVM/GroupGenerator.cpp
  ExecToLLVM/HistogramGenerator.cpp
  ExecToLLVM/IntegerDot.cpp
  ExecToLLVM/KernelBuilder.cpp
  ExecToLLVM/LaneIndex.cpp
  ExecToLLVM/LoopGenerator.cpp
  ExecToLLVM/MatmulGenerator.cpp
  ExecToLLVM/PanelReader.cpp
  ExecToLLVM/ScalarOps.cpp
  ExecToLLVM/ScatterGenerator.cpp
  ExecToLLVM/StructuredOps.cpp
  ExecToLLVM/TileKernel.cpp
  ExecToLLVM/TileRowsGenerator.cpp
  LINK QuantPeftTarget QuantPeftTransforms)
