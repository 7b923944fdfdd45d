quant_peft_library(QuantPeftStablehloToLinalg
  StablehloToLinalg/ChannelsLast.cpp
  StablehloToLinalg/ControlFlow.cpp
  StablehloToLinalg/Converter.cpp
  StablehloToLinalg/Devices.cpp
  StablehloToLinalg/Elementwise.cpp
  StablehloToLinalg/KnownIntegers.cpp
  StablehloToLinalg/Random.cpp
  StablehloToLinalg/Rearranging.cpp
  StablehloToLinalg/RecognizeRandom.cpp
  StablehloToLinalg/Reducing.cpp
  StablehloToLinalg/ScalarBodies.cpp
  StablehloToLinalg/Scatter.cpp
  StablehloToLinalg/Slicing.cpp
  StablehloToLinalg/Sorting.cpp
  StablehloToLinalg/SourceOp.cpp
  StablehloToLinalg/SpecialFunctions.cpp
  StablehloToLinalg/StablehloToLinalg.cpp
  StablehloToLinalg/Windows.cpp
  LINK QuantPeftAnalysis QuantPeftTargetInfo)

quant_peft_library(QuantPeftFromQuant
  QuantToQuantPeft/QuantToQuantPeft.cpp
  QuantToQuantPeft/QuantizedStablehlo.cpp
  LINK QuantPeftAnalysis QuantPeftTargetInfo)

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
  QuantPeftToLinalg/Schedule.cpp
  LINK QuantPeftAnalysis QuantPeftTargetInfo)

quant_peft_library(QuantPeftToExec
  QuantPeftToExec/GroupMaps.cpp
  QuantPeftToExec/NarrowAffine.cpp
  QuantPeftToExec/QuantPeftToExec.cpp
  QuantPeftToExec/RadixSelect.cpp
  LINK QuantPeftToLinalg)

quant_peft_library(QuantPeftToTiled
  ExecToTiled/ExecToTiled.cpp
  ExecToTiled/GridBuilder.cpp
  ExecToTiled/GridKinds.cpp
  ExecToTiled/MemoryPlanner.cpp
  QuantPeftToTiled/DecomposeForTiles.cpp
  QuantPeftToTiled/QuantPeftToTiled.cpp
  QuantPeftToTiled/TiledLayers.cpp
  QuantPeftToTiled/TiledLookups.cpp
  QuantPeftToTiled/TiledQuantization.cpp
  QuantPeftToTiled/TiledRandom.cpp
  QuantPeftToTiled/TiledUpdates.cpp
  LINK QuantPeftToLinalg)

quant_peft_library(QuantPeftGeneratedToLLVM
  GeneratedToLLVM/AssertToReturn.cpp
  GeneratedToLLVM/ExpandMath.cpp
  LINK QuantPeftTargetInfo)

quant_peft_library(QuantPeftExecToLLVM
  ExecToLLVM/AttentionGradient.cpp
  ExecToLLVM/AttentionReader.cpp
  ExecToLLVM/AttentionRows.cpp
  ExecToLLVM/BlockDot.cpp
  ExecToLLVM/BlockProduct.cpp
  ExecToLLVM/CpuBuilder.cpp
  ExecToLLVM/CpuEmitter.cpp
  ExecToLLVM/ExpandedStrip.cpp
  ExecToLLVM/FewRows.cpp
  ExecToLLVM/GenerateCode.cpp
  ExecToLLVM/GroupGenerator.cpp
  ExecToLLVM/HistogramGenerator.cpp
  ExecToLLVM/IntegerDot.cpp
  ExecToLLVM/Lines.cpp
  ExecToLLVM/LoopGenerator.cpp
  ExecToLLVM/ManyRows.cpp
  ExecToLLVM/MatmulGenerator.cpp
  ExecToLLVM/PanelReader.cpp
  ExecToLLVM/ProductGenerator.cpp
  ExecToLLVM/RecurrenceGenerator.cpp
  ExecToLLVM/RoundedStrip.cpp
  ExecToLLVM/RowGenerator.cpp
  ExecToLLVM/ScatterGenerator.cpp
  ExecToLLVM/SortGenerator.cpp
  ExecToLLVM/TileMultiplier.cpp
  ExecToLLVM/TileRowsGenerator.cpp
  ExecToLLVM/TileWriter.cpp
  LINK QuantPeftEmitters QuantPeftGeneratedToLLVM)

quant_peft_library(QuantPeftExecToNVVM
  ExecToNVVM/AttentionBlock.cpp
  ExecToNVVM/AttentionGradientGrid.cpp
  ExecToNVVM/AttentionGrid.cpp
  ExecToNVVM/ContractionGrid.cpp
  ExecToNVVM/CopyingMatmul.cpp
  ExecToNVVM/CudaBuilder.cpp
  ExecToNVVM/CudaEmitter.cpp
  ExecToNVVM/DirectMatmul.cpp
  ExecToNVVM/ElementGrid.cpp
  ExecToNVVM/FewRowsAttention.cpp
  ExecToNVVM/FragmentDecoder.cpp
  ExecToNVVM/GenerateCudaCode.cpp
  ExecToNVVM/GroupGrid.cpp
  ExecToNVVM/HistogramGrid.cpp
  ExecToNVVM/LaunchGenerator.cpp
  ExecToNVVM/MatmulGrid.cpp
  ExecToNVVM/MatmulShape.cpp
  ExecToNVVM/MemoryBarrier.cpp
  ExecToNVVM/RecurrenceGrid.cpp
  ExecToNVVM/ReductionGrid.cpp
  ExecToNVVM/RowGrid.cpp
  ExecToNVVM/ScalarAttention.cpp
  ExecToNVVM/ScatterGrid.cpp
  ExecToNVVM/SharedRows.cpp
  ExecToNVVM/SlabMultiplier.cpp
  ExecToNVVM/StreamingMatmul.cpp
  ExecToNVVM/Team.cpp
  ExecToNVVM/TensorAttention.cpp
  ExecToNVVM/TensorCores.cpp
  ExecToNVVM/TileChoice.cpp
  ExecToNVVM/TiledMatmul.cpp
  LINK QuantPeftEmitters QuantPeftGeneratedToLLVM)

quant_peft_library(QuantPeftTiledToLLVM
  TiledToLLVM/TiledCombining.cpp
  TiledToLLVM/TiledCopies.cpp
  TiledToLLVM/TiledGenerator.cpp
  TiledToLLVM/TiledLanes.cpp
  LINK QuantPeftExecToLLVM QuantPeftToLinalg)
