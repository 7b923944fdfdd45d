quant_peft_library(QuantPeftAnalysis
  Extents.cpp
  KernelAccess.cpp
  LinalgMatchers.cpp
  NamePattern.cpp
  Names.cpp
  WeightPath.cpp
  LINK QuantPeftBuilders QuantPeftExecDialect)
