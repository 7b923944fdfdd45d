// RUN: quant-peft-opt %s --split-input-file --verify-diagnostics

// expected-error @+1 {{invalid scheme 'int3': expected int4, int8, q4_0 or sfp8}}
#scheme = #quant_peft.scheme<int3>

// -----

// expected-error @+1 {{q4_0 takes no options}}
#scheme = #quant_peft.scheme<q4_0:channel>

// -----

// expected-error @+1 {{expected one scale type: f32, bf16 or f16}}
#scheme = #quant_peft.scheme<int4:scale=f64>

// -----

// expected-error @+1 {{expected one scale type: f32, bf16 or f16}}
#scheme = #quant_peft.scheme<int4:scale=f16:scale=f16>

// -----

// expected-error @+1 {{unknown option 'rows'; expected channel, group=N or scale=T}}
#scheme = #quant_peft.scheme<int4:rows>

// -----

// expected-error @+1 {{unknown option 'channel=2'}}
#scheme = #quant_peft.scheme<int4:channel=2>

// -----

// expected-error @+1 {{expected at most one of channel and group=N}}
#scheme = #quant_peft.scheme<int4:channel:group=32>

// -----

// expected-error @+1 {{the group size must be a positive integer}}
#scheme = #quant_peft.scheme<int4:group=0>

// -----

// expected-error @+1 {{the group size must be a positive integer}}
#scheme = #quant_peft.scheme<int4:group>

// -----

// expected-error @+1 {{the group size must be a positive integer}}
#scheme = #quant_peft.scheme<int4:group=4294967328>

// -----

// expected-error @+1 {{sfp8 always has f32 scales}}
#scheme = #quant_peft.scheme<sfp8:scale=f16>
