quant_peft_library(QuantPeftAnalysis
  ControlFlow.cpp
  Extents.cpp
  KernelAccess.cpp
  Launches.cpp
  LinalgMatchers.cpp
  NamePattern.cpp
  Names.cpp
  Plans.cpp
  Softmax.cpp
  WeightPath.cpp
  LINK QuantPeftBuilders)
