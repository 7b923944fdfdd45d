quant_peft_library(QuantPeftBuilders
  ScalarBuilder.cpp
  TensorBuilder.cpp
  LINK QuantPeftExecDialect)
