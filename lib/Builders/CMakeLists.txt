quant_peft_library(QuantPeftBuilders
  Codes.cpp
  ExtentProduct.cpp
  ScalarBuilder.cpp
  TensorBuilder.cpp
  LINK QuantPeftExecDialect)
