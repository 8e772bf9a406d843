"""Loop nests: the scheduled form that stands between a Kernel and a target's code.

`lowering` writes a Kernel as a plain `nest`, and a target's recipe applies `transforms` to that. Each keeps
the values that the `interpreter` gives, and the rules that `verify` checks. A renderer then only spells out
the nodes, in order.
"""
