"""The forms that follow the graph: fused expressions, the schedule and the plan."""
