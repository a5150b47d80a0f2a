"""What is read off a decision afterwards, on demand.

state       the model as it was solved, whatever has been edited since
names       from a name to its entries, by scenario and by index
solved      a decision's recourse, and the tables of `by_scenario` and `duals`
prices      duals, with scenario_lp for those of each scenario
conflict    the constraints that make a model infeasible
    rounding    a decision in fewer digits, where that is as good
    resolve     the further solves that those three need
"""
