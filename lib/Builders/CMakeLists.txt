quant_peft_library(QuantPeftBuilders
  Codes.cpp
  ScalarBuilder.cpp
  TensorBuilder.cpp
  LINK QuantPeftExecDialect)
