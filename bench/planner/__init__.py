"""Times the planner's candidates, and fits its cost model to them."""
