quant_peft_library(QuantPeftWeights
  ErrorFeedback.cpp
  Evaluator.cpp
  Groups.cpp
  HostTensor.cpp
  Interpreter.cpp
  Packer.cpp
  Quantizer.cpp
  ScaleSearch.cpp
  ScaleTuner.cpp
  StoredCodes.cpp
  WeightStore.cpp
  LINK QuantPeftAnalysis)
target_link_libraries(QuantPeftWeights PRIVATE $<BUILD_INTERFACE:Eigen3::Eigen>)
