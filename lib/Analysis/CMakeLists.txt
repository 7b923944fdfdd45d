quant_peft_library(QuantPeftAnalysis
  ControlFlow.cpp
  Extents.cpp
  KernelAccess.cpp
  LinalgMatchers.cpp
  NamePattern.cpp
  Names.cpp
  Softmax.cpp
  WeightPath.cpp
  LINK QuantPeftBuilders QuantPeftTiledDialect)
