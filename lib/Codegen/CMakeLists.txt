quant_peft_library(QuantPeftBuilders
  Builders/Attention.cpp
  Builders/Codes.cpp
  Builders/Experts.cpp
  Builders/ExtentProduct.cpp
  Builders/InverseErf.cpp
  Builders/PlainQuantizer.cpp
  Builders/Recurrence.cpp
  Builders/ScalarBuilder.cpp
  Builders/Sorting.cpp
  Builders/TensorBuilder.cpp
  LINK QuantPeftExecDialect)

quant_peft_library(QuantPeftEmitters
  Emitters/ElementEmitter.cpp
  Emitters/KernelBuilder.cpp
  Emitters/LaneIndex.cpp
  Emitters/PanelDecoder.cpp
  Emitters/PlanGenerator.cpp
  Emitters/ScalarOps.cpp
  Emitters/StructuredOps.cpp
  LINK QuantPeftAnalysis QuantPeftTargetInfo)
