"""Forms of known operators that TensorRT's parser refuses, or accepts but computes differently.

A rule returns the reason for refusing the node, or a falsy value if it finds no problem. A rule that needs an unknown
shape or value raises Decline, which counts as no problem.
"""

from rewriter.targets.tensorrt_rules import control_flow, element_types, forms, misread, spatial

# The report gives a node's first refusal, so the order counts.
_TABLES = [module.rule.by_op for module in (misread, forms, spatial, control_flow, element_types)]

RULES = {op: [rule for table in _TABLES for rule in table.get(op, ())] for ops in _TABLES for op in ops}
