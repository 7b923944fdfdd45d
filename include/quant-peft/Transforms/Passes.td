//===- Passes.td - Transformation passes -------------------*- tablegen -*-===//
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
//===----------------------------------------------------------------------===//

#ifndef QUANT_PEFT_TRANSFORMS_PASSES_TD
#define QUANT_PEFT_TRANSFORMS_PASSES_TD

include "mlir/Pass/PassBase.td"
include "quant-peft/Target/TargetOption.td"

defvar builderDialects = [
  "QuantPeftDialect", "::mlir::arith::ArithDialect",
  "::mlir::linalg::LinalgDialect", "::mlir::tensor::TensorDialect"];

//===----------------------------------------------------------------------===//
// Import
//===----------------------------------------------------------------------===//

def NameSignaturePass : Pass<"quant-peft-name-signature", "ModuleOp"> {
  let summary = "Name the arguments and results of public functions";
  let description = [{
    Sets `quant_peft.name` from an argument's location and a result's
    `jax.result_info`, and `quant_peft.donated_to` from `tf.aliasing_output`.
    Names that are already there stay.
  }];
  let dependentDialects = ["QuantPeftDialect"];
}

def InlinePass : Pass<"quant-peft-inline", "ModuleOp"> {
  let summary = "Inline every call and composite, and drop private functions";
  let description = [{
    Unlike the stock inliner it accepts unregistered ops. Recursion and calls to
    functions without a body are errors, and so are calls nested over 256 deep and
    a function that would grow past 4,000,000 ops.
  }];
}

def CheckOperandsPass : Pass<"quant-peft-check-operands", "ModuleOp"> {
  let summary = "Make bad indices and divisors errors at run time";
  let description = [{
    Upstream leaves these undefined: an index out of range in `tensor.extract` or
    `tensor.insert`, an integer divisor of 0, and a signed quotient that overflows.
    The pass adds a `cf.assert` wherever the ranges of the operands do not rule
    them out.
  }];
  let dependentDialects = !listconcat(builderDialects, ["::mlir::cf::ControlFlowDialect"]);
}

def MarkWeightsPass : Pass<"quant-peft-mark-weights", "ModuleOp"> {
  let summary = "Mark the arguments that a weights file has";
  let description = [{
    They get the attribute `quant_peft.stored`. From it, the conversion of
    StableHLO learns which loops go through a stack of weights.
  }];
  let options = [ListOption<"files", "files", "std::string", "Safetensors files">];
}

def DropGradientMarksPass : Pass<"quant-peft-drop-gradient-marks", "ModuleOp"> {
  let summary = "Remove what a model says of its gradients";
  let description = [{
    An op with the attribute `quant_peft.gradient` passes on its first operand.
    With the value `"stop"` no gradient flows through it, and with `"surrogate"`
    the gradient goes to its second operand. Any other value names a custom
    derivative that cannot be followed. These marks stand in the way of fusion, so
    they go once no gradient is going to be taken. A module that had any is marked
    `quant_peft.for_inference`, and the passes that take gradients refuse it.
  }];
}

def ExposeKeysPass : Pass<"quant-peft-expose-keys", "ModuleOp"> {
  let summary = "Make public functions take and return keys as their words";
  let description = [{
    Files and arrays have no type for a key, so callers pass what
    `jax.random.key_data` gives.
  }];
  let dependentDialects = ["QuantPeftDialect"];
}

def BindWeightsPass : Pass<"quant-peft-bind-weights", "ModuleOp"> {
  let summary = "Turn the arguments that a weights file has into weights";
  let description = [{
    It is an error if such a tensor has another type than its argument, or if
    the file lacks a member of a tree of parameters whose others it has. Stored
    codes count as a float tensor, which `quant-peft-quantize` then replaces.
  }];
  let options = [
    ListOption<"files", "files", "std::string", "Safetensors files">,
    ListOption<"inputs", "inputs", "std::string",
               "Patterns for the arguments that stay run-time inputs">
  ];
  let dependentDialects = ["QuantPeftDialect"];
}

//===----------------------------------------------------------------------===//
// Raise and rewrite
//===----------------------------------------------------------------------===//

def RaisePass : Pass<"quant-peft-raise", "ModuleOp"> {
  let summary = "Find the dense, einsum, expert and embedding layers";
  let description = [{
    A weight is a `quant_peft.weight` or a constant, seen through transposes,
    reshapes, static slices and float conversions. A linalg contraction with a
    weight, or its `simulate_quant`, on either side
    becomes a layer, with the transposes around it and its
    bias. So does one with a sum over axes of a weight. A lookup of whole rows in a
    weight becomes `embed`. A contraction with matrices that data picks from a weight
    becomes `experts`.

    Weights that are quantized already make an integer layer with the same values.
    They may be a `dequantize`, its plain lowering, `(codes - zero) * scale` or
    `codes / scale`, by tensor, channel or group, or bare codes of up to 8 bits. The
    codes get 4 or 8 bits. If their type or that of the zero points is wider, their
    data decides.

    An immutable `ml_program.global` is read as a constant, or without data as the
    weight of its name.
  }];
  let options = [
    ListOption<"files", "files", "std::string", "Safetensors files with the named weights">,
    Option<"keepScales", "keep-scales", "bool", "false",
           "Leave the arithmetic on codes as it is written, so that its scales have gradients">
  ];
  let dependentDialects = builderDialects;
}

def FoldWeightsPass : Pass<"quant-peft-fold-weights", "ModuleOp"> {
  let summary = "Replace weights and their quantizations by constants";
  let description = [{
    For a host compiler, which would otherwise quantize at every call and have to
    supply each named weight itself. Run it after `quant-peft-quantize`.
  }];
  let options = [ListOption<"files", "files", "std::string", "Safetensors files with the named weights">];
  let dependentDialects = ["::mlir::arith::ArithDialect"];
}

def RaiseAttentionPass : Pass<"quant-peft-raise-attention", "ModuleOp"> {
  let summary = "Find attention, and make it one op";
  let description = [{
    Matches a product of queries and keys, then any of a constant scale, a soft
    cap, a bias and masks, in that order, then a softmax and a product with
    values. Axes may be transposed, merged and split on the way. Shapes must be
    static. Roundings to 16 bits between the two products are dropped, but for
    that after the bias.
  }];
  let dependentDialects = builderDialects;
  let options = [
    Option<"minKeys", "min-keys", "int64_t", "0",
           "Leave attention over fewer keys alone">,
    Option<"maxHeadSize", "max-head-size", "int64_t", "INT64_MAX",
           "Leave attention with longer keys or values alone">,
  ];
}

defvar schemeOption = Option<"scheme", "scheme", "std::string", [{"none"}],
    "The scheme for the layers that no rule selects">;
defvar rulesOption = ListOption<"rules", "rules", "std::string",
    "PATTERN=SCHEME; the first rule that matches a layer decides">;
defvar codesOption = ListOption<"files", "files", "std::string",
    "Safetensors files, which may hold stored codes">;

class RewritePass<string name, list<Option> extraOptions = []> : Pass<name, "ModuleOp"> {
  let options = !listconcat([schemeOption, rulesOption], extraOptions, [codesOption]);
  let dependentDialects = builderDialects;
}

def QuantizePass : RewritePass<"quant-peft-quantize", [
    Option<"int8Activations", "int8-activations", "bool", "false",
           "Also quantize activations, in the layers whose groups allow it">]> {
  let summary = "Rewrite layers to take quantized weights";
  let description = [{
    Each weight op is quantized once per scheme, from its stored values, however
    many layers use it. A layer that contracts it along other axes than the
    first did reads it through `dequantize`, as a lookup does. A layer that is
    left alone gets a `quant_peft.float_reason`.

    Unless a rule selects them, tables and their tied heads get 8 bits, and LoRA
    factors stay in float. The pattern `<tables>` matches the former.

    A selected layer whose weight is simulated takes the scheme and the axes of
    the simulation, so that its weight values stay the same. If those values are
    not `f32`, it too reads them through `dequantize`.

    A layer reads the codes that `files` hold for its weight, scheme and axes. A
    weight that they have only as codes keeps the scheme of those.
  }];
}

def SimulatePass : RewritePass<"quant-peft-simulate"> {
  let summary = "Wrap the weights of layers in fake quantization";
  let description = [{
    The weights become `f32`, with the values that `quant-peft-quantize` would
    give them. A layer whose codes are stored becomes an integer layer.
  }];
}

//===----------------------------------------------------------------------===//
// Training
//===----------------------------------------------------------------------===//

defvar trainingDialects = !listconcat(builderDialects, [
  "::mlir::affine::AffineDialect", "::mlir::cf::ControlFlowDialect", "::mlir::func::FuncDialect",
  "::mlir::math::MathDialect", "::mlir::scf::SCFDialect"]);

def LoraPass : Pass<"quant-peft-lora", "ModuleOp"> {
  let summary = "Add low-rank adapters to layers";
  let description = [{
    Adds `scale * (x · a) · b` to each chosen layer, in float or quantized. The
    factors are new arguments, `adapters/PATH/lora/a` and `b`, in gemma.peft's
    shapes. A new function, `init_adapters`, draws their initial values from a key.

    With `dora`, each output is also multiplied by its *gain*: a third argument,
    `magnitude`, over the norm of its weights and their update. No gradient flows
    through that norm.

    With `slots`, each row has an adapter of its own. Both factors get a first,
    dynamic axis, and a new argument `adapters/slots` has each row's place on it.
    All adapted layers must then be dense, with the same rows.
  }];
  let dependentDialects = trainingDialects;
  let options = [
    Option<"rank", "rank", "int64_t", "8", "For the layers whose pattern names none">,
    ListOption<"layers", "layers", "std::string",
               "PATTERN or PATTERN=RANK, where 0 means no adapter. By default, all layers.">,
    Option<"alpha", "alpha", "double", "0", "The scale is alpha / rank, or 1 if this is 0">,
    Option<"rslora", "rslora", "bool", "false", "Divide alpha by the root of the rank instead">,
    Option<"dropout", "dropout", "double", "0",
           "Of each adapter's input, drawn from a new argument dropout_key">,
    Option<"switchDropout", "switch-dropout", "bool", "false",
           "Apply dropout only where a new argument is_training holds">,
    Option<"dora", "dora", "bool", "false", "Give each output a magnitude of its own">,
    Option<"storedGains", "stored-gains", "bool", "false",
           "For DoRA, take each gain as an argument, and add a function find_gains">,
    Option<"slots", "slots", "bool", "false", "Let each row choose among several adapters">,
    Option<"init", "init", "std::string", [{"gemma"}], "Whose initial values: gemma or peft">,
    Option<"batched", "batched", "std::string", [{"DenseGeneral(_[0-9]+)?"}],
           "The layers whose second factor has the kernel's batch axes too">
  ];
}

def ExposeWeightsPass : Pass<"quant-peft-expose-weights", "ModuleOp"> {
  let summary = "Turn weights into arguments, so that they can be trained";
  let description = [{
    Each chosen float weight becomes a last argument `weights/NAME`, in `f32` or
    wider. Before layers are raised, that keeps its layer in float and without an
    adapter. After quantization is simulated, it is rounded in each call.
  }];
  let dependentDialects = trainingDialects;
  let options = [ListOption<"weights", "weights", "std::string", "Patterns for their names">];
}

def GradPass : Pass<"quant-peft-grad", "ModuleOp"> {
  let summary = "Differentiate functions in reverse mode";
  let description = [{
    Gives each public function `NAME` that has one of the chosen arguments or
    weights a sibling `NAME_grad`, which also returns `gradients/PARAMETER` for each.
    If the first result is a float scalar, that is the loss. Otherwise the sibling
    takes `cotangents/RESULT` for each float result.
  }];
  let dependentDialects = trainingDialects;
  let options = [
    ListOption<"wrt", "wrt", "std::string",
               "Patterns for arguments and weights. By default, the adapters.">,
    Option<"pullback", "pullback", "bool", "false",
           "Always take cotangents, and return only the gradients of arguments">,
    Option<"recompute", "recompute", "bool", "false",
           "Keep only the activations between layers, and compute the others again">
  ];
}

def TrainPass : Pass<"quant-peft-train", "ModuleOp"> {
  let summary = "Turn a model into the functions that train it with AdamW";
  let description = [{
    Replaces the one function of a model by `accumulate`, `update`, `evaluate` and,
    for ReLoRA, `prune`. Its first result is a scalar loss, or else logits for
    cross-entropy. The parameters are the adapters and the chosen weights.
  }];
  let dependentDialects = trainingDialects;
  let options = [
    ListOption<"weights", "weights", "std::string", "Patterns for the weights to train">,
    Option<"learningRate", "learning-rate", "double", "2e-4", "At its peak">,
    Option<"beta1", "beta1", "double", "0.9", "The decay of the first moment">,
    Option<"beta2", "beta2", "double", "0.999", "The decay of the second moment">,
    Option<"epsilon", "epsilon", "double", "1e-8", "Added to the root of the second moment">,
    Option<"weightDecay", "weight-decay", "double", "0", "Times the learning rate">,
    Option<"clip", "clip", "double", "1", "The largest norm of all gradients, or 0 for any">,
    Option<"warmup", "warmup", "int64_t", "0", "The steps in which the rate rises">,
    Option<"steps", "steps", "int64_t", "0", "Where a cosine decay ends, or 0 for none">,
    Option<"restart", "restart", "int64_t", "0", "ReLoRA's period, or 0 for none">,
    Option<"restartWarmup", "restart-warmup", "int64_t", "10", "The steps of rising after a restart">,
    Option<"restartAnneal", "restart-anneal", "int64_t", "1", "The steps of falling before one">,
    Option<"restartFloor", "restart-floor", "double", "0.001", "The share of the rate at one">,
    Option<"pruneRatio", "prune-ratio", "double", "0.9", "The share of the moments that one zeroes">,
    Option<"recompute", "recompute", "bool", "false", "As for quant-peft-grad">,
    Option<"onlyEvaluate", "only-evaluate", "bool", "false",
           "Make no function but evaluate, which needs no parameter">
  ];
}

//===----------------------------------------------------------------------===//
// Calibration
//===----------------------------------------------------------------------===//

def InstrumentInputsPass : Pass<"quant-peft-instrument-inputs", "ModuleOp"> {
  let summary = "Turn a model into sections that sum the second moments of layers' inputs";
  let description = [{
    Replaces all functions by `stage0`, `stage1` and so on, which between them run
    the first public one as far as its last selected layer. A section takes the inputs
    that it needs, and `carried/N` from the sections before it.

    For each input of selected layers it returns `moments/N`, the sum of
    `x * transpose(x)` for each batch of the kernel, and `rows/N`, the number of
    terms. The `quant_peft.layers` of `moments/N` number those layers among the
    float layers and lookups of the module. Layers inside `scf` ops are left out.

    With `weighted`, each term has a factor in the argument `factors/N`, which has
    the shape of the input's rows.
  }];
  let dependentDialects = trainingDialects;
  let options = [
    schemeOption, rulesOption, codesOption,
    Option<"memory", "memory", "int64_t", "256 << 20",
           "The bytes of weights and moments at which a section ends">,
    Option<"weighted", "weighted", "bool", "false", "Take a factor for each row">
  ];
}

def InstrumentDamagePass : Pass<"quant-peft-instrument-damage", "ModuleOp"> {
  let summary = "Turn a model into a function that estimates what quantizing each layer costs";
  let description = [{
    Keeps the first public function, and gives it the argument `damage_key` and the
    results `damage/LAYER/SCHEME`, by the numbers of the layer and of the scheme.
    A layer that a rule selects has only the first.

    One backward pass takes random noise, whose covariance is the curvature of the
    loss, from the first float result to the layers. The damage is half the squared
    product of that with what quantizing changes in a layer's result, summed over
    the layer's rows, for each row of the model's result.

    With `moments`, the results describe the noise `g` at each selected layer's result
    instead. `factors/LAYER` has the squared norm of each row. `moments/LAYER` has
    the blocks on the diagonal of the sum of `g * transpose(g)`, unless the kernel is
    a table or has batches.
  }];
  let dependentDialects = trainingDialects;
  let options = [
    ListOption<"schemes", "schemes", "std::string", "To try on the layers that no rule selects">,
    rulesOption, codesOption,
    Option<"logits", "logits", "bool", "false",
           "The loss is the KL divergence of a softmax, and not half the squared error">,
    Option<"tables", "tables", "bool", "false", "Try the schemes on tables that no rule selects too">,
    Option<"moments", "moments", "bool", "false", "Return the noise's moments, and no damage">
  ];
}

def InstrumentWeightsPass : Pass<"quant-peft-instrument-weights", "ModuleOp"> {
  let summary = "Turn a model into a function that compares it with itself under other weights";
  let description = [{
    Keeps the first public function, and runs it twice: as it is, and with the `f32`
    argument `rounded/LAYER` in place of each selected weight. Layers that share their
    codes share the argument of the first.

    The result `totals/loss` is the loss between the two first float results.
    `gradients/LAYER` is its gradient for each such argument that is no table.
  }];
  let dependentDialects = trainingDialects;
  let options = [
    schemeOption, rulesOption, codesOption,
    Option<"logits", "logits", "bool", "false",
           "The loss is the KL divergence of a softmax, and not half the squared error">
  ];
}

//===----------------------------------------------------------------------===//
// Plan
//===----------------------------------------------------------------------===//

def PackLayersPass : Pass<"quant-peft-pack-layers", "ModuleOp"> {
  let summary = "Choose packed layouts, and turn contractions into matmuls";
  let description = [{
    Constant weights are packed while compiling, and a table that a layer also
    uses is read from the layer's copy. Other float contractions with enough
    rows pack their right operand at run time. The rest is left for the plain
    lowering.

    The target chooses the layouts. If it has no matmul for one, a plain
    contraction decodes the packed weights as it reads them. A target that
    multiplies 16-bit floats splits `f32` activations into three `bf16` parts
    without loss, unless `round-activations` is given.
  }];
  let options = [
    TargetOption,
    Option<"roundActivations", "round-activations", "std::string", [{""}],
           "f16 or bf16: the type that f32 activations are rounded to">
  ];
  let dependentDialects = !listconcat(builderDialects, [
    "::mlir::cf::ControlFlowDialect", "::mlir::math::MathDialect", "exec::ExecDialect"]);
}

def OutlineGlobalsPass : Pass<"quant-peft-outline-globals", "ModuleOp"> {
  let summary = "Move what is known at compile time into shared globals";
  let dependentDialects = ["exec::ExecDialect"];
}

def DetachWeightsPass : Pass<"quant-peft-detach-weights", "ModuleOp"> {
  let summary = "Leave the weights out, and add a function that packs them";
  let description = [{
    Each global that comes from named weights becomes `external`. The new function
    `pack_weights` takes those weights, and returns the bytes of all globals.
  }];
  let dependentDialects = !listconcat(builderDialects, [
    "::mlir::cf::ControlFlowDialect", "::mlir::math::MathDialect"]);
}

def NormalizePass : Pass<"quant-peft-normalize", "ModuleOp"> {
  let summary = "Reduce linalg and tensor ops to the few that kernels are made of";
  let description = [{
    Also asserts that dynamic extents agree, and computes each from the extents
    of the function's arguments. An assertion about data moves into a kernel.
    What loops and branches compute or check of extents moves out of them.
  }];
  let dependentDialects = !listconcat(builderDialects, [
    "::mlir::affine::AffineDialect", "::mlir::cf::ControlFlowDialect"]);
}

def SimplifyViewsPass : Pass<"quant-peft-simplify-views", "::mlir::func::FuncOp"> {
  let summary = "Leave out the work that reshapes and slices make needless";
  let description = [{
    A reshape leaves alone the dynamic axes that it does not change. If only one
    index of an axis is kept, such as the last token, the matmuls before compute
    only that. It takes a normalized function, after CSE.
  }];
}

def FormKernelsPass : Pass<"quant-peft-form-kernels", "ModuleOp"> {
  let summary = "Fuse ops into kernels, outline them, and share equal ones";
  let description = [{
    A value is stored if it is returned, is an operand of a matmul, or would
    otherwise be computed more than once. Everything else is computed by the
    kernel that needs it. The target may set further limits. An op that is not
    known, and has no `KernelOpInterface`, gets a kernel of its own. A reduction
    of each row, as in a norm, joins the kernel that spreads it over the row.
  }];
  let options = [TargetOption];
}

def GroupKernelsPass : Pass<"quant-peft-group-kernels", "ModuleOp"> {
  let summary = "Bring together the calls of kernels that can be one launch";
  let description = [{
    Those are layers that share an input, what follows each of them, and updates
    that share their indices. If the target's matmuls can compute their own rows,
    the call that gives those becomes their prologue.
  }];
  let options = [TargetOption];
}

def AssignBuffersPass : Pass<"quant-peft-assign-buffers", "ModuleOp"> {
  let summary = "Turn each public function into a plan over one arena";
  let description = [{
    Results are written where the caller wants them. Slices and scatters update a
    dead value in place, and so does an elementwise kernel whose result goes to
    that donated buffer. Buffers that are never live together share memory. A loop
    keeps its state in the same buffers from step to step.
  }];
  let dependentDialects = ["exec::ExecDialect", "::mlir::arith::ArithDialect",
                           "::mlir::cf::ControlFlowDialect", "::mlir::scf::SCFDialect"];
}

def VerifyStagePass : Pass<"quant-peft-verify", "ModuleOp"> {
  let summary = "Check that only what a stage allows remains";
  let options = [
    Option<"stage", "stage", "std::string", [{"import"}],
           "import, raise, rewrite, plan or generate">
  ];
}

#endif // QUANT_PEFT_TRANSFORMS_PASSES_TD
