quant_peft_library(QuantPeftDialect
  QuantPeft/AffineOps.cpp
  QuantPeft/AttentionOps.cpp
  QuantPeft/Contraction.cpp
  QuantPeft/KeyOps.cpp
  QuantPeft/LayerOps.cpp
  QuantPeft/OpSyntax.cpp
  QuantPeft/PruningOps.cpp
  QuantPeft/QuantPeftDialect.cpp
  QuantPeft/QuantizationOps.cpp
  QuantPeft/RecurrenceOps.cpp
  QuantPeft/SamplerOps.cpp
  QuantPeft/ScatterOps.cpp
  QuantPeft/Scheme.cpp
  QuantPeft/SortingOps.cpp
  QuantPeft/TrainingOps.cpp
  LINK QuantPeftFormats)

quant_peft_library(QuantPeftExecDialect
  Exec/ExecOps.cpp
  Exec/KernelInterface.cpp
  Exec/Layouts.cpp
  LINK QuantPeftDialect)

quant_peft_library(QuantPeftTiledDialect
  Tiled/GridCost.cpp
  Tiled/GridOp.cpp
  Tiled/TiledOps.cpp
  LINK QuantPeftExecDialect)

quant_peft_library(QuantPeftStablehloReader
  StablehloReader/BooleanConstants.cpp
  StablehloReader/ModelText.cpp
  StablehloReader/OpReader.cpp
  StablehloReader/StablehloReader.cpp
  LINK QuantPeftSupport)

# The external models build the plain lowering, and so lie above it.
quant_peft_library(QuantPeftInterfaces
  Models/Bufferization.cpp
  Models/Shapes.cpp
  Models/Tiling.cpp
  LINK QuantPeftToLinalg)
