quant_peft_library(QuantPeftAnalysis
  Extents.cpp
  LinalgMatchers.cpp
  Names.cpp
  WeightPath.cpp
  LINK QuantPeftBuilders QuantPeftExecDialect)
