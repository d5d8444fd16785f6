"""The order of the steps: prepare, match, plan, lower, splice, confirm and describe."""
