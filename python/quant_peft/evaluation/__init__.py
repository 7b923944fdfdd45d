"""Measures what quantization costs a language model on a text."""

from quant_peft.evaluation.evaluating import Evaluation, evaluate
from quant_peft.evaluation.layer_costs import LayerCost
from quant_peft.evaluation.report import write_report
from quant_peft.evaluation.scores import Scores

__all__ = ["Evaluation", "LayerCost", "Scores", "evaluate", "write_report"]
