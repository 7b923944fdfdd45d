quant_peft_library(QuantPeftDialect
  QuantPeft/Contraction.cpp
  QuantPeft/LayerOps.cpp
  QuantPeft/QuantPeftDialect.cpp
  QuantPeft/QuantizationOps.cpp
  QuantPeft/Scheme.cpp)

quant_peft_library(QuantPeftExecDialect
  Exec/ExecOps.cpp
  Exec/Layouts.cpp
  LINK QuantPeftDialect)

quant_peft_library(QuantPeftStablehloReader
  StablehloReader/BooleanConstants.cpp
  StablehloReader/OpReader.cpp
  StablehloReader/StablehloReader.cpp)
