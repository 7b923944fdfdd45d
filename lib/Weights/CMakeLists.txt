quant_peft_library(QuantPeftWeights
  Evaluator.cpp
  HostTensor.cpp
  Packer.cpp
  Quantizer.cpp
  WeightStore.cpp
  LINK QuantPeftAnalysis QuantPeftExecDialect QuantPeftSupport)
